"""What DeepSpeed's checkpoints allow beyond an `Engine`'s: a save between updates, and a load in parts."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from phalanx.checkpoint.loading import Checkpoint
from phalanx.engine import Engine, EngineInternals
from phalanx.errors import UsageError

LATEST = "latest"  # the file that names the newest tag


def save_last_update(engine: Engine, folder: Path, extra: Any) -> None:
    """Saves the state after the last update. Gradients that have accumulated since stay for the next one."""
    with EngineInternals(engine).gradients_aside():
        engine.save(folder, extra, keep=1)


def load_parts(engine: Engine, scheduler: Any, folder: Path, *, with_optimizer: bool, with_scheduler: bool) -> Any:
    """Loads the weights, and the optimizer's and scheduler's state if asked to. Returns the checkpoint's `extra`."""
    refuse_deepspeeds_own(folder)
    if not with_optimizer:
        extra = _load_weights(engine, scheduler if with_scheduler else None, folder)
    else:
        own = copy.deepcopy(scheduler.state_dict()) if scheduler and not with_scheduler else None
        extra = engine.load(folder, missing_ok=True)
        if own:
            scheduler.load_state_dict(own)
    if extra is None:
        raise UsageError(f"there is no checkpoint in {folder}")
    return extra


def refuse_deepspeeds_own(folder: Path) -> None:
    if any(folder.glob("*model_states.pt")):
        raise UsageError(f"{folder} is DeepSpeed's own; its zero_to_fp32.py gives weights to load before initialize")


def whole_state(checkpoint: Checkpoint, aliases: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Reads a checkpoint's state dict in fp32. `aliases` has all names of each tied parameter."""
    state = checkpoint.own(0)["buffers"]
    for name, entry in checkpoint.shared("parameters").items():
        whole = [slice(0, size) for size in entry["shape"]]
        weight = checkpoint.read(f"weights/{name}", entry["shape"], whole, torch.float32)
        state |= dict.fromkeys(aliases.get(name, [name]), weight)
    return state


def _load_weights(engine: Engine, scheduler: Any, folder: Path) -> Any:
    internals = EngineInternals(engine)
    if not (checkpoint := internals.open_checkpoint(folder, "load_checkpoint()")):
        return None
    engine.load_state_dict(whole_state(checkpoint, internals.aliases))
    engine.zero_grad()
    if scheduler:
        for saved in checkpoint.shared("optimizers")["schedulers"]:
            scheduler.load_state_dict(saved)
    return checkpoint.shared("extra")
