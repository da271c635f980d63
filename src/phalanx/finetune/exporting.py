"""Writes a model from a job's checkpoint, with no engine and no data.

The model is built on the meta device. Each tensor is read when it is written: from the checkpoint, or from the base
model's files where the checkpoint leaves it out.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from phalanx.checkpoint.catalog import INDEX, checkpoints_in
from phalanx.checkpoint.export import write_export
from phalanx.checkpoint.hf.export_plan import ExportPlan, ExportRequest, ToLazy, plan_export
from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.checkpoint.loading import Checkpoint, find_damage
from phalanx.checkpoint.shards import require_same_shapes
from phalanx.distributed import run_or_raise
from phalanx.errors import ConfigError, UsageError, failing_as
from phalanx.finetune.config import ExportDtype, JobConfig
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.adapter_files import fetch_adapter
from phalanx.finetune.model.base_files import fetch_base_files, open_files
from phalanx.finetune.model.building import ModelInputs, build_model
from phalanx.finetune.model.opening import open_model
from phalanx.finetune.model.special_tokens import SpecialTokens, end_tokens
from phalanx.finetune.output.extra_files import add_companions
from phalanx.finetune.output.history import History, base_obstacle
from phalanx.finetune.output.model_files import export_type, report_export
from phalanx.finetune.output.readback import read_back
from phalanx.finetune.tasks.registry import task_for
from phalanx.model.precision import DTYPES

_CALL = "phalanx export"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """None leaves a choice to the job's own settings."""

    step: int | str = "last"  # or "best"
    dtype: ExportDtype | None = None
    merge: bool | None = None
    model: str | None = None


def export_checkpoint(run: Path, folder: Path, options: ExportOptions, group: JobGroup) -> None:
    try:
        if os.path.lexists(folder) and any(not name.startswith(".export-") for name in os.listdir(folder)):
            raise ConfigError(f"--to: {folder} is not empty; choose a new folder")
        _export(*_choose(run, options.step, group), folder, options, group)
    except OSError as error:  # a job that still runs may also have removed the checkpoint
        raise ConfigError(f"the model cannot be exported: {error}") from None


def _export(checkpoint: Checkpoint, history: History, folder: Path, options: ExportOptions, group: JobGroup) -> None:
    group.log(f"exporting step {history.step} from {checkpoint.path}")
    inputs = _open_inputs(history, options, group)
    _, model = build_model(inputs)
    files = None if inputs.job.from_scratch else open_files(model, inputs.source)
    if files:
        files.origin.remember()
        files.finish()
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    left_out = {*checkpoint.base["fingerprints"], *checkpoint.base["quantized"]}
    _require_fit(model, checkpoint, left_out)
    if files and history.weights is None:  # release 12f9242 kept the base model's weights, and no checksum of them
        frozen = {name: parameter for name, parameter in model.named_parameters() if parameter not in trained}
        left_out = {name for name, parameter in frozen.items() if _is_rounded_copy(name, parameter, checkpoint, files)}
        trained |= {parameter for name, parameter in frozen.items() if name not in left_out}
    request = ExportRequest(
        model,
        model.state_dict(keep_vars=True),
        merge=bool(inputs.job.lora and inputs.job.lora.merge),
        trained=trained,
        origin=files.origin if files else None,
        dtype=export_type(inputs.job),
    )
    with failing_as(UsageError, "the model cannot be exported"):
        plan = _with_companions(plan_export(request, _tensors(model, checkpoint, files, left_out)), inputs)
        run_or_raise(group.communicator, _CALL, write_export(lambda: plan, folder))
    if weight := read_back(folder, inputs, model, copied=files.origin.carried if files else ()):
        group.log(f"warning: {weight} is not finite")
    report_export(inputs, folder, group)


def _choose(run: Path, step: int | str, group: JobGroup) -> tuple[Checkpoint, History]:
    """Returns the newest whole checkpoint of that step."""
    if step == "best":
        if (best := _choose(run, "last", group)[1].best_step()) is None:
            raise ConfigError(f"--step: the job in {run} kept no best checkpoint, which checkpoint.keep_best does")
        step = best
    faults: list[str] = []
    for path in _candidates(run, step):
        if fault := run_or_raise(group.communicator, _CALL, find_damage(path))[0]:
            faults.append(f"{path} is damaged: {fault}")
            continue
        for each in faults:
            group.log(f"warning: {each}")
        checkpoint = Checkpoint(path, 0)
        try:
            history = History.model_validate(checkpoint.shared("extra"))
        except ValidationError:
            raise ConfigError(f"{path} was not written by phalanx train; a script calls engine.export()") from None
        if step not in ("last", history.step):
            raise ConfigError(f"--step: {path} is of step {history.step}; to choose a step, name the job's output_dir")
        return checkpoint, history
    raise ConfigError(f"no whole checkpoint was found: {'; '.join(faults)}")


def _candidates(run: Path, step: int | str) -> Iterator[Path]:
    if (run / INDEX).is_file():
        yield run
        return
    if not (found := checkpoints_in(run / "checkpoints") or checkpoints_in(run)):
        raise ConfigError(f"{run} holds no checkpoint of a job" if run.is_dir() else f"there is no folder {run}")
    if step != "last" and step not in (steps := sorted({its_step for _, its_step in found})):
        raise ConfigError(f"--step: {run} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}")
    yield from (path for path, its_step in found if step in ("last", its_step))


def _open_inputs(history: History, options: ExportOptions, group: JobGroup) -> ModelInputs:
    job = _job_of(history, options)
    try:
        source = open_model(job, True, task_for(job))
    except ConfigError as error:
        raise ConfigError(f"{error}; --model says where the job's base model is now") from None
    source = replace(source, has_images=history.has_images, frozen=history.frozen)
    ends = history.end_tokens
    if ends is None:  # release 12f9242 did not store them
        ends = [source.tokenizer.eos_token_id] if job.data.format == "text" else end_tokens(source.tokenizer)
    inputs = ModelInputs(
        job=job,
        source=source,
        base=fetch_base_files(job, source, group),
        tokens=SpecialTokens(used=[], trained=[], ends=ends),
        lora_tokens=history.lora_tokens,
        is_resumed=True,
        adapter=fetch_adapter(job.lora, group),
    )
    if cause := base_obstacle(history, inputs):
        raise ConfigError(f"{cause} since the job began; give --model the folder of the model that it started from")
    return inputs


def _job_of(history: History, options: ExportOptions) -> JobConfig:
    """Returns the job's settings, with the very base model and adapter that it had, wherever the command is run."""
    job = JobConfig.from_mapping(history.resolved | {"output_dir": "."})
    model = options.model or (history.base if history.base and os.path.isdir(history.base) else job.model)
    changes: dict[str, Any] = {
        "model": model,
        "data": job.data.model_copy(update={"chat_template": history.chat_template}),
    }
    changes["model_revision"] = history.revision if model == job.model and not os.path.isdir(model) else None
    if options.dtype:
        changes["export"] = job.export.model_copy(update={"dtype": options.dtype})
    if options.merge and not job.lora:
        raise ConfigError("--merge is for a job with LoRA, and this one trained the whole model")
    if job.lora:
        lora: dict[str, Any] = {} if options.merge is None else {"merge": options.merge}
        if history.adapter_folder and os.path.isdir(history.adapter_folder):
            lora["adapter"] = history.adapter_folder
        changes["lora"] = job.lora.model_copy(update=lora)
    return job.model_copy(update=changes)


def _require_fit(model: Any, checkpoint: Checkpoint, left_out: set[str]) -> None:
    parameters, described = dict(model.named_parameters()), checkpoint.shared("parameters")
    try:
        require_same_shapes(
            {name: entry["shape"] for name, entry in described.items() if name not in left_out},
            {name: tuple(parameter.shape) for name, parameter in parameters.items() if name not in left_out},
        )
    except UsageError as error:
        raise ConfigError(f"{checkpoint.path} does not fit the model that its settings give: {error}") from None


def _is_rounded_copy(name: str, parameter: Tensor, checkpoint: Checkpoint, files: Pretrained) -> bool:
    """Returns whether the checkpoint's weight is that of the files, in any precision."""
    if not files.holds(parameter):
        return False
    saved, base = _saved(name, parameter, checkpoint), files.read(parameter, ())
    return any(saved.equal(base.to(dtype).to(saved.dtype)) for dtype in DTYPES.values())


def _saved(name: str, parameter: Tensor, checkpoint: Checkpoint) -> Tensor:
    return checkpoint.read(f"weights/{name}", parameter.shape, [slice(0, n) for n in parameter.shape], parameter.dtype)


def _tensors(model: Any, checkpoint: Checkpoint, files: Pretrained | None, left_out: set[str]) -> ToLazy:
    """Returns where the values of each of the model's tensors are."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    entries = model.state_dict(keep_vars=True)
    buffers = {entries[name]: value for name, value in checkpoint.own(0)["buffers"].items() if name in entries}

    def read(tensor: Tensor, region: Slices) -> Tensor:
        if (name := names.get(tensor)) is None:
            return buffers.get(tensor, tensor).detach()[region].clone()
        if files and name in left_out:
            return files.read(tensor, region).clone()  # a merge writes to it
        return _saved(name, tensor, checkpoint)[region]

    return lambda tensor: LazyTensor(buffers.get(tensor, tensor).dtype, tuple(tensor.shape), partial(read, tensor))


def _with_companions(plan: ExportPlan, inputs: ModelInputs) -> ExportPlan:
    """Adds the tokenizer and the like to the small files, so that they are in place before the weights are."""

    def write_settings(folder: Path) -> None:
        plan.write_settings(folder)
        add_companions(folder, inputs)

    return replace(plan, write_settings=write_settings)
