"""How much more of the disk a job takes at its peak. A checkpoint is written before an old one is removed."""

import shutil
import statistics
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from phalanx.checkpoint.catalog import checkpoints_in
from phalanx.engine import EngineInternals
from phalanx.errors import ConfigError
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.preparation import PreparedJob
from phalanx.model.precision import DTYPES
from phalanx.record.ring import EVENTS

_TENSOR_BYTES = 200  # its entry in a file's header
_SMALL_BYTES = 64 << 10  # a rank's random states, or the small files of a model or a job
_STEP_BYTES = 400  # a line of metrics
_RECORD_BYTES = EVENTS.end + 4096  # a rank's ring, in whole pages


def require_space(run: PreparedJob, done: int, group: JobGroup, checkpoints: Path) -> None:
    """Refuses a job at step `done` that the disk cannot hold, or warns if only its last checkpoint does not fit."""
    every, keep = run.job.checkpoint.every, _most_kept(run)
    checkpoint, model = checkpoint_bytes(run, group.size), _model_bytes(run)
    saves = steps = run.steps - done  # by the clock, any step may be followed by one
    if steps and isinstance(every, int) and not run.job.keeps_best:
        saves = (run.steps - 1) // every - done // every + 1

    def need(saves: int, keep: int) -> int:
        return _peak(checkpoints, saves, keep, checkpoint, model) + steps * _STEP_BYTES + _SMALL_BYTES

    if (needed := need(saves, keep)) <= (free := shutil.disk_usage(checkpoints.parent).free):
        return
    is_refused = not saves or need(saves - 1, keep) > free
    asked = needed
    if is_refused:  # the next run writes its records before it measures
        asked += group.size * _RECORD_BYTES
    finding = (
        f"{checkpoints.parent} has {decimal(free)} free and needs {decimal(asked)}, at {decimal(checkpoint)} a "
        f"checkpoint and {decimal(model)} for the model"
    )
    if is_refused:
        advice = "free some space"
        if checkpoints_in(diverged := checkpoints / "diverged"):
            advice += f", as by removing {diverged}"
        if need(saves, 1 + run.job.keeps_best) < needed:
            advice += ", or lower checkpoint.keep"
        raise ConfigError(f"output_dir: {finding}; {advice}")
    group.log(f"warning: {finding}; unless space is freed, the model is exported without the last checkpoint")


def lacks_room_for_last(run: PreparedJob, ranks: int, checkpoints: Path) -> bool:
    """Returns whether the model fits, but not together with one more checkpoint."""
    model = _model_bytes(run)
    both = _peak(checkpoints, 1, _most_kept(run), checkpoint_bytes(run, ranks), model)
    return model <= shutil.disk_usage(checkpoints.parent).free < both


def _most_kept(run: PreparedJob) -> int:
    """The best checkpoint stays beside the newest and the last healthy one, even if they are more than `keep`."""
    keep = run.job.checkpoint.keep
    return max(keep, min(keep + 1, 3)) if run.job.keeps_best else keep


def _peak(checkpoints: Path, saves: int, keep: int, checkpoint: int, model: int) -> int:
    if not saves:
        return model
    held = len(checkpoints_in(checkpoints))
    at_most, at_the_end = min(saves, max(keep - held, 0) + 1), min(saves, keep - held)
    scraps = sum(file.stat().st_size for file in checkpoints.glob(".*/*"))  # the next save clears them
    return max(at_most * checkpoint, at_the_end * checkpoint + model) - scraps


def checkpoint_bytes(run: PreparedJob, ranks: int) -> int:
    model, copies = run.engine.model, 1 + run.job.optimizer.moments  # with the master weights
    trained = 4 + run.job.optimizer.moments * (4 if run.job.engine.optimizer_state == "fp32" else 2)
    total = sum(buffer.nbytes for buffer in model.buffers()) + ranks * _SMALL_BYTES
    internals = EngineInternals(run.engine)
    width, left_out = internals.frozen_itemsize, internals.base_parameters
    total += len(left_out) * 2 * _TENSOR_BYTES  # their descriptions
    for parameter in (parameter for parameter in model.parameters() if parameter not in left_out):
        itemsize = trained if parameter.requires_grad else max(parameter.itemsize, width)
        total += round(run.numel(parameter) * itemsize) + copies * (ranks + 1) * _TENSOR_BYTES
    return total


def _export_itemsize(run: PreparedJob) -> int:
    """Returns the size of the type that most of the exported weights have."""
    job, origin = run.job, EngineInternals(run.engine).origin
    if job.export.dtype != "auto":
        return DTYPES[job.export.dtype].itemsize
    if origin is None or (job.lora and not job.lora.merge):
        return 4
    return max(statistics.mode(dtype.itemsize for dtype in origin.dtypes.values()), 2)


def _model_bytes(run: PreparedJob) -> int:
    model: Any = run.engine.model
    kept, copied = set(model.parameters()), sum(run.carried.values())
    if run.job.lora and not run.job.lora.merge:  # peft keeps both tables with an adapter on either
        tables = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        trained = {parameter for parameter in kept if parameter.requires_grad}
        kept = trained | tables if trained & tables and not run.inputs.lora_tokens else trained
        copied = sum(4 * run.numel(parameter) for parameter in kept) if run.carried else 0  # under a second name
    copied += sum(
        path.stat().st_size for path in run.inputs.base.companions if path.name != "tokenizer.json" and path.exists()
    )
    tokenizer = run.inputs.source.tokenizer.backend_tokenizer.to_str(pretty=True).encode()
    itemsize = _export_itemsize(run)
    weights = sum(itemsize * run.numel(parameter) + _TENSOR_BYTES for parameter in kept)
    return weights + copied + len(tokenizer) + _SMALL_BYTES
