"""What an earlier run left in `output_dir`, as far as it is needed before the data is read or a layout is chosen."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from phalanx.checkpoint.catalog import DamageError, checkpoints_in
from phalanx.checkpoint.loading import Checkpoint
from phalanx.errors import Error
from phalanx.finetune.config import JobConfig
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import LEGACY_DATA_DEFAULTS, History


def earlier_history(output: OutputFolder) -> History | None:
    """Returns the history of the finished model, or of the newest readable checkpoint. Faults are reported later."""
    with suppress(Error, OSError):
        if finished := output.finished():
            return finished
        for path, _ in checkpoints_in(output.checkpoints):
            with suppress(Error, DamageError, ValidationError, OSError):
                return History.model_validate(Checkpoint(path, 0).shared("extra"))
    return None


def kept_data_keys(job: JobConfig, output: OutputFolder) -> dict[str, Any]:
    """Returns the keys of `data` that a run keeps, and so its tokens, because it began under other defaults."""
    if (history := earlier_history(output)) is None:
        return {}
    given, resolved = history.given["data"], history.resolved["data"]
    if all(given[key] == resolved[key] for key in LEGACY_DATA_DEFAULTS):
        return {}
    keys = (*LEGACY_DATA_DEFAULTS, "max_length")
    return {key: resolved[key] for key in keys if getattr(job.data, key) == given[key] != resolved[key]}


def kept_choices(job: JobConfig, output: OutputFolder) -> dict[str, Any]:
    """Returns the fields of `JobInputs` by which a run keeps the trainable weights and the sequences it began with."""
    if (history := earlier_history(output)) is None:
        return {}
    given, resolved = history.given, history.resolved
    choices: dict[str, Any] = {"is_resumed": True, "lora_tokens": history.lora_tokens}
    choices["may_pack"] = resolved["data"]["packed"] == given["data"]["packed"]
    if job.lora and given["lora"] and job.lora.target_parameters == given["lora"]["target_parameters"]:
        choices["kept_lora"] = {"target_parameters": resolved["lora"]["target_parameters"]}
    return choices
