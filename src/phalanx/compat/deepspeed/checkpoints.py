"""What DeepSpeed's checkpoints allow beyond an `Engine`'s: a save between updates, and a load in parts."""

import copy
from pathlib import Path
from typing import Any

import torch

from phalanx.engine import Engine, EngineInternals
from phalanx.errors import UsageError


def save_last_update(engine: Engine, folder: Path, extra: Any) -> None:
    """Gradients that have accumulated since are not saved, and stay for the next update."""
    with EngineInternals(engine).gradients_aside():
        engine.save(folder, extra, keep=1)


def load_parts(engine: Engine, scheduler: Any, folder: Path, *, of_optimizer: bool, of_scheduler: bool) -> Any:
    """The weights and these parts' states. Returns the checkpoint's `extra`."""
    if any(folder.glob("*model_states.pt")):
        raise UsageError(f"{folder} is DeepSpeed's own; its zero_to_fp32.py gives weights to load before initialize")
    if not of_optimizer:
        extra = _load_weights(engine, scheduler if of_scheduler else None, folder)
    else:
        own = copy.deepcopy(scheduler.state_dict()) if scheduler and not of_scheduler else None
        extra = engine.load(folder, missing_ok=True)
        if own:
            scheduler.load_state_dict(own)
    if extra is None:
        raise UsageError(f"there is no checkpoint in {folder}")
    return extra


def _load_weights(engine: Engine, scheduler: Any, folder: Path) -> Any:
    internals = EngineInternals(engine)
    if not (checkpoint := internals.open_checkpoint(folder, "load_checkpoint()")):
        return None
    state, aliases = checkpoint.own(0)["buffers"], internals.aliases
    for name, entry in checkpoint.shared("parameters").items():
        whole = [slice(0, size) for size in entry["shape"]]
        weight = checkpoint.read(f"weights/{name}", entry["shape"], whole, torch.float32)
        state |= dict.fromkeys(aliases.get(name, [name]), weight)
    engine.load_state_dict(state)
    engine.zero_grad()
    for saved in checkpoint.shared("optimizers")["schedulers"] if scheduler else ():
        scheduler.load_state_dict(saved)
    return checkpoint.shared("extra")
