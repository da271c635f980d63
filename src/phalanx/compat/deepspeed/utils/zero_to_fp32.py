"""Reads the whole fp32 weights from a checkpoint of `save_checkpoint`, in one process and without an engine."""

from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from phalanx.checkpoint.catalog import DamageError, checkpoints_in
from phalanx.checkpoint.loading import Checkpoint
from phalanx.compat.deepspeed.checkpoints import LATEST, refuse_deepspeeds_own, whole_state
from phalanx.errors import UsageError

__all__ = ["get_fp32_state_dict_from_zero_checkpoint", "load_state_dict_from_zero_checkpoint"]

Model = TypeVar("Model", bound=nn.Module)


def get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir: str | PathLike[str], tag: object = None) -> dict[str, Any]:
    folder = Path(checkpoint_dir).expanduser()
    if tag is None and not (folder / LATEST).is_file():
        raise UsageError(f"there is no {folder / LATEST}; name the checkpoint's tag")
    folder /= (folder / LATEST).read_text().strip() if tag is None else str(tag)
    refuse_deepspeeds_own(folder)
    if not (found := checkpoints_in(folder)):
        raise UsageError(f"there is no checkpoint in {folder}")
    try:
        checkpoint = Checkpoint(found[0][0], 0)
    except DamageError as damage:
        raise UsageError(f"{found[0][0]} is damaged: {damage}") from None
    return whole_state(checkpoint, checkpoint.shared("extra").get("aliases", {}))


def load_state_dict_from_zero_checkpoint(
    model: Model, checkpoint_dir: str | PathLike[str], tag: object = None
) -> Model:
    """Loads the weights into a model that belongs to no engine, and moves it to the CPU."""
    state, model = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), model.cpu()
    missing, unexpected = model.load_state_dict(state, strict=False)
    entries = model.state_dict(keep_vars=True)
    loaded = {id(entries[name]) for name in state if name in entries}  # a tied weight needs one of its names
    if wrong := [*(name for name in missing if id(entries[name]) not in loaded), *unexpected]:
        raise UsageError(f"the checkpoint is of another model: only one of the two has {wrong[0]}")
    return model
