"""What a checkpoint or a finished model says of the job that made it, and what another run may change.

Invariant: no difference is passed over. It is returned, to be announced, or it is refused.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from phalanx.config.differences import differences
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.guard.state import GuardState
from phalanx.finetune.model.building import ModelInputs
from phalanx.finetune.preparation import JobInputs, PreparedJob
from phalanx.finetune.vision.parts import Part

# Keys and sections. What the data's keys lead to is compared as well.
_DATA_SOURCE_KEYS = (
    *("data.path", "data.subset", "data.revision", "data.split", "data.format", "data.columns", "data.sources"),
    *("data.validation_file", "data.chat_template", "data.cache", "data.num_proc", "vision.image_folder"),
)
_RESUMABLE = (
    *_DATA_SOURCE_KEYS,
    "model_revision",  # so are the files of the model
    "epochs",
    "max_steps",
    "optimizer",
    "schedule",
    "lora.merge",
    "checkpoint",
    "guard",
    "eval",
    "export",
    "log",
    "engine",
)
_NOT_RESUMABLE = ("optimizer.name", "optimizer.decay_norms_and_biases", "engine.loss_scale.initial", "engine.quantize")
_RESULT_NEUTRAL = (*_DATA_SOURCE_KEYS, "model_revision", "checkpoint", "guard", "eval", "log", "engine")
_NUMERICS_KEYS = (
    "engine.precision",
    "engine.clip_grad_norm",
    "engine.loss_scale",
    "engine.quantize",
    "engine.optimizer_state",
)
_EXPORT_KEYS = ("lora.merge", "export")
_LENGTH_AND_EXPORT_KEYS = ("epochs", "max_steps", *_EXPORT_KEYS)
# Release 12f9242 stored no such keys, and read its data as these values do.
LEGACY_DATA_DEFAULTS = {"sample_by": "line", "ignore": ["markers", "omissions"], "split_turns": "never"}


class History(BaseModel):
    """A checkpoint's `extra`. The loop keeps `step`, `updates` and `unvalidated` up to date."""

    format: Literal[1] = 1
    given: dict[str, Any]
    resolved: dict[str, Any]
    data: int  # fingerprints
    config: int
    ranks: int
    base: str | None = None  # the model's folder, however it was spelled
    weights: int | None = None  # the checksum of that model's weights
    revision: str | None = None  # and its commit on the hub
    adapter: int | None = None  # the checksum of the adapter that the job goes on from
    adapter_folder: str | None = None  # and its folder, however it was spelled
    lora_tokens: list[int] = []  # whose embeddings the adapter trains
    end_tokens: list[int] | None = None  # these four let `phalanx export` do without the data
    has_images: bool = False
    frozen: tuple[Part, ...] = ()
    chat_template: str | None = None  # the text of `data.chat_template`
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    unvalidated: dict[str, Any] | None = None  # the metrics of `step`, if a stop cut its validation short
    guard: GuardState = Field(default_factory=GuardState)
    best: list[tuple[int, float]] = []  # each step whose validation loss was the lowest so far, with that loss

    def best_step(self, up_to: float = math.inf) -> int | None:
        return max((step for step, _ in self.best if step <= up_to), default=None)

    def note_validation(self, loss: float | None) -> bool:
        """Returns whether the current step is the best so far."""
        if loss is None or (self.best and self.best[-1][1] <= loss):
            return False
        self.best.append((self.step, loss))
        return True

    @field_validator("given", "resolved")
    @classmethod
    def _fill_defaults(cls, settings: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.field_name == "resolved" and isinstance(settings.get("data"), dict):
            settings = {"task": "sft"} | settings | {"data": LEGACY_DATA_DEFAULTS | settings["data"]}
        if info.field_name == "resolved" and isinstance(settings.get("lora"), dict):
            settings = settings | {"lora": {"target_parameters": []} | settings["lora"]}  # as in release 12f9242
        return _with_defaults(JobConfig, settings)


def _with_defaults(section: type[BaseModel], stored: dict[str, Any]) -> dict[str, Any]:
    """Gives each absent key its default, and so each null section that cannot be turned off."""
    inner = {
        name: kind
        for name, field in section.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }
    defaults = section.model_construct().model_dump(mode="json", exclude={*inner, *stored})
    filled = stored | defaults  # changes are announced in this order
    for name, kind in inner.items():
        values = stored.get(name)
        if values is None and section.model_fields[name].annotation is kind:
            values = {}
        filled[name] = _with_defaults(kind, values) if isinstance(values, dict) else values
    return filled


class _Change(NamedTuple):
    key: str
    then: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} was {json.dumps(self.then)} and is now {json.dumps(self.now)}"

    def is_in(self, keys: tuple[str, ...], but_not: tuple[str, ...] = ()) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys) and not (but_not and self.is_in(but_not))


def new_history(run: PreparedJob, ranks: int) -> History:
    inputs = run.inputs
    given, resolved = _settings(inputs.job), _settings(run.job)
    data, config = inputs.corpus.contents.fingerprint, inputs.source.fingerprint
    return History(
        given=given,
        resolved=resolved,
        data=data,
        config=config,
        ranks=ranks,
        base=_folder(run.job.model),
        weights=inputs.base.checksum,
        revision=inputs.source.revision,
        adapter=inputs.adapter.checksum if inputs.adapter else None,
        adapter_folder=_folder(inputs.adapter.name) if inputs.adapter else None,
        lora_tokens=inputs.lora_tokens or [],
        end_tokens=inputs.tokens.ends,
        has_images=inputs.source.has_images,
        frozen=inputs.source.frozen,
        chat_template=inputs.job.data.chat_template and str(inputs.source.tokenizer.chat_template),
    )


def changes_on_resuming(then: History, run: PreparedJob) -> list[str]:
    """Returns the changes that apply from the next step, or to the export if no step is left. Refuses others."""
    changes = _changes(then, then.resolved, run.job, run.inputs)
    holds = f"output_dir: {run.job.output_dir} holds a job at step {then.step}"
    if cause := _obstacle(then, run.inputs, _blocking_resume(changes)):
        raise ConfigError(f"{holds}, which cannot go on because {cause}; undo that, or choose another output_dir")
    if run.steps < then.step:
        keys = f"max_steps={then.step}"
        if run.job.epochs is not None and run.job.epochs * run.steps_per_epoch < then.step:
            keys += " epochs=null"
        raise ConfigError(
            f"{holds}, and this one ends at step {run.steps}; set {keys} to export it as it is, "
            "or choose another output_dir"
        )
    if run.steps == then.step:
        asked = {change.key for change in _asked(then, run.inputs)}  # not what `auto` has moved
        if idle := [
            c for c in _affecting_the_model(changes) if c.key in asked and not c.is_in(_LENGTH_AND_EXPORT_KEYS)
        ]:
            raise ConfigError(
                f"{holds}, with no step left to train, but {', '.join(map(str, idle))}; undo that, raise epochs or "
                "max_steps, or choose another output_dir"
            )
    return list(map(str, changes))


def changes_updates(then: History, run: PreparedJob) -> bool:
    """Returns whether the same batches would now give other updates, for another reason than the job's length."""
    asked = _affecting_the_model(_asked(then, run.inputs))
    return any(not change.is_in(_LENGTH_AND_EXPORT_KEYS) for change in asked)


def changes_since_finishing(then: History, inputs: JobInputs) -> list[str]:
    """Returns the changes that would give the same model, and refuses others. Spelling out a default is none."""
    unresolved = {change.key for change in _changes(then, then.resolved, inputs.job, inputs)}
    changes = [change for change in _asked(then, inputs) if change.key in unresolved]
    refused = _affecting_the_model(changes)
    if cause := _obstacle(then, inputs, refused):
        advice = "choose another output_dir"
        if not _obstacle(then, inputs, _blocking_resume(changes)):
            more = " and raise epochs or max_steps" if any(not c.is_in(_EXPORT_KEYS) for c in refused) else ""
            advice += f", or move its model/ away{more} to go on from its last checkpoint"
        raise ConfigError(f"output_dir: {inputs.job.output_dir} holds a finished job, but {cause}; {advice}")
    return list(map(str, changes))


def _blocking_resume(changes: list[_Change]) -> list[_Change]:
    return [change for change in changes if not change.is_in(_RESUMABLE, _NOT_RESUMABLE)]


def _affecting_the_model(changes: list[_Change]) -> list[_Change]:
    return [change for change in changes if not change.is_in(_RESULT_NEUTRAL, _NUMERICS_KEYS)]


def base_obstacle(then: History, inputs: ModelInputs) -> str | None:
    """Returns how the base model differs from the one that the job began with."""
    if then.config != inputs.source.fingerprint:
        return f"the config.json of {inputs.job.model} has changed"
    if then.weights is not None and then.weights != inputs.base.checksum:
        return f"the weights of {inputs.job.model} have changed"
    if inputs.adapter and then.adapter != inputs.adapter.checksum:
        return f"the weights of the adapter {inputs.adapter.name} have changed"
    return None


def _obstacle(then: History, inputs: JobInputs, refused: list[_Change]) -> str | None:
    if refused:
        return ", ".join(map(str, refused))
    earlier = ""
    if then.revision and inputs.source.revision not in (None, then.revision):
        earlier = f" (to go on, set model_revision={then.revision})"
    if cause := base_obstacle(then, inputs):
        return cause + earlier
    if then.data != inputs.corpus.contents.fingerprint:
        return f"the data has changed: {inputs.job.data.name} and the model's tokenizer give other tokens{earlier}"
    return None


def _settings(job: JobConfig) -> dict[str, Any]:
    return job.model_dump(mode="json", exclude={"output_dir"})  # the folder may be moved


def _asked(then: History, inputs: JobInputs) -> list[_Change]:
    return _changes(then, then.given, inputs.job, inputs)


def _changes(then: History, settings: Mapping[str, Any], job: JobConfig, inputs: JobInputs) -> list[_Change]:
    changes = [_Change._make(each) for each in differences(settings, _settings(job))]
    if then.weights is not None and not base_obstacle(then, inputs):  # the same base model, wherever it is now
        changes = [change for change in changes if change.key != "model"]
    return [change for change in changes if not _is_respelling(change, then)]


def _is_respelling(change: _Change, then: History) -> bool:
    if change.key == "model":
        if (folder := _folder(change.now)) is None:
            return False
        return folder == then.base or os.path.basename(folder) == then.revision
    if change.key == "data.path" and change.then and change.now:
        return _real(change.then) == _real(change.now)
    return change.key == "lora.targets" and set(change.then) == set(change.now)


def _folder(model: str) -> str | None:
    return path if os.path.isdir(path := _real(model)) else None


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
