"""How much more of the disk a job takes at its peak. A checkpoint is written before an old one is removed."""

import shutil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from phalanx.checkpoint.catalog import checkpoints_in
from phalanx.errors import ConfigError
from phalanx.finetune.preparation import Prepared

_TENSOR_BYTES = 200  # its entry in a file's header
_SMALL_BYTES = 64 << 10  # a rank's random states, or a model's small files
_STEP_BYTES = 400  # a line of metrics


def require_space(run: Prepared, done: int, ranks: int, checkpoints: Path) -> None:
    """For a job that has `done` steps behind it."""
    every, keep = run.job.checkpoint.every, run.job.checkpoint.keep
    checkpoint, model = _checkpoint_bytes(run, ranks), _model_bytes(run)
    needed = model
    if saves := run.steps - done:  # by the clock, any step may be followed by one
        if isinstance(every, int):
            saves = (run.steps - 1) // every - done // every + 1
        held = len(checkpoints_in(checkpoints))
        at_most, at_the_end = min(saves, max(keep - held, 0) + 1), min(saves, keep - held)
        scraps = sum(file.stat().st_size for file in checkpoints.glob(".*/*"))  # the next save clears them
        needed = max(at_most * checkpoint, at_the_end * checkpoint + model) + (run.steps - done) * _STEP_BYTES - scraps
    if needed > (free := shutil.disk_usage(checkpoints.parent).free):
        raise ConfigError(
            f"output_dir: {checkpoints.parent} has {decimal(free)} free and needs {decimal(needed)}, at "
            f"{decimal(checkpoint)} a checkpoint and {decimal(model)} for the model; free some space"
            + (", or lower checkpoint.keep" if saves > 1 and keep > 1 else "")
        )


def _checkpoint_bytes(run: Prepared, ranks: int) -> int:
    optimizer, model = run.job.optimizer, run.engine.model
    copies = 1 + (bool(optimizer.momentum) if optimizer.name == "sgd" else 2)  # the master and its moments
    total = sum(buffer.nbytes for buffer in model.buffers()) + ranks * _SMALL_BYTES
    for parameter in model.parameters():
        total += 4 * copies * parameter.numel() if parameter.requires_grad else parameter.nbytes
        total += copies * (ranks + 1) * _TENSOR_BYTES
    return total


def _model_bytes(run: Prepared) -> int:
    model: Any = run.engine.model
    kept = set(model.parameters())
    if run.job.lora and not run.job.lora.merge:  # peft keeps both tables with an adapter on either
        tables = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        trained = {parameter for parameter in kept if parameter.requires_grad}
        kept = trained | tables if trained & tables else trained
    tokenizer = run.inputs.source.tokenizer.backend_tokenizer.to_str(pretty=True).encode()
    return sum(4 * parameter.numel() + _TENSOR_BYTES for parameter in kept) + len(tokenizer) + _SMALL_BYTES
