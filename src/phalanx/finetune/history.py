"""What a checkpoint or a finished model says of the job that made it, and what another run may change.

Invariant: no difference is passed over. It is returned, to be announced, or it is refused.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from phalanx.errors import ConfigError
from phalanx.finetune.job import Job
from phalanx.finetune.preparation import Inputs, Prepared

# Keys and sections. What the data's keys lead to is compared as well.
_SOURCE_OF_DATA = ("data.path", "data.format", "data.columns")
_MAY_CHANGE = (
    *_SOURCE_OF_DATA,
    "epochs",
    "max_steps",
    "optimizer",
    "schedule",
    "lora.merge",
    "checkpoint",
    "eval",
    "engine",
)
_EXCEPT = ("optimizer.name", "engine.loss_scale.initial")
_SPARE_THE_MODEL = (*_SOURCE_OF_DATA, "checkpoint", "eval", "engine")
_EXCEPT_OF_ENGINE = ("engine.precision", "engine.clip_grad_norm", "engine.loss_scale")


class History(BaseModel):
    """A checkpoint's `extra`. The loop keeps `step`, `updates` and `unvalidated` up to date."""

    format: Literal[1] = 1
    given: dict[str, Any]
    resolved: dict[str, Any]
    data: int  # fingerprints
    config: int
    ranks: int
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    unvalidated: dict[str, Any] | None = None  # the metrics of `step`, if a stop cut its validation short


class _Change(NamedTuple):
    key: str
    then: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} was {json.dumps(self.then)} and is now {json.dumps(self.now)}"

    def is_in(self, keys: tuple[str, ...], but_not: tuple[str, ...] = ()) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys) and not (but_not and self.is_in(but_not))


def new_history(run: Prepared, ranks: int) -> History:
    inputs = run.inputs
    given, resolved = _settings(inputs.job), _settings(run.job)
    return History(
        given=given, resolved=resolved, data=inputs.fingerprint, config=inputs.source.fingerprint, ranks=ranks
    )


def changes_on_resuming(then: History, run: Prepared) -> list[str]:
    """The changes that take effect from the next step. Others are refused."""
    changes = list(_differences(then.resolved, _settings(run.job)))
    if cause := _obstacle(then, run.inputs, [each for each in changes if not each.is_in(_MAY_CHANGE, _EXCEPT)]):
        raise ConfigError(
            f"output_dir: {run.job.output_dir} holds a job at step {then.step}, which cannot go on because {cause}; "
            "undo that, or choose another output_dir"
        )
    if run.steps < then.step:
        raise ConfigError(
            f"output_dir: {run.job.output_dir} holds a job at step {then.step}, and this one ends at step {run.steps}; "
            f"set max_steps={then.step} to export it as it is, or choose another output_dir"
        )
    return list(map(str, changes))


def changes_since_finishing(then: History, inputs: Inputs) -> list[str]:
    """The changes that would give the same model. Others are refused. A default may be spelled out, or left open."""
    now = _settings(inputs.job)
    unresolved = {change.key for change in _differences(then.resolved, now)}
    changes = [change for change in _differences(then.given, now) if change.key in unresolved]
    if cause := _obstacle(then, inputs, [c for c in changes if not c.is_in(_SPARE_THE_MODEL, _EXCEPT_OF_ENGINE)]):
        raise ConfigError(
            f"output_dir: {inputs.job.output_dir} holds a finished job, but {cause}; choose another output_dir, or "
            "move its model/ away to go on from its last checkpoint"
        )
    return list(map(str, changes))


def _obstacle(then: History, inputs: Inputs, refused: list[_Change]) -> str | None:
    if refused:
        return ", ".join(map(str, refused))
    if then.config != inputs.source.fingerprint:
        return f"the config.json of {inputs.job.model} has changed"
    if then.data != inputs.fingerprint:
        return f"the data has changed: {inputs.job.data.path} and the model's tokenizer give other tokens"
    return None


def _settings(job: Job) -> dict[str, Any]:
    return job.model_dump(mode="json", exclude={"output_dir"})  # the folder may be moved


def _differences(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[_Change]:
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield _Change(prefix + key, old, new)
