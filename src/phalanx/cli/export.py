"""`phalanx export`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.launch.launcher import is_one_of_several
from phalanx.errors import ConfigError
from phalanx.finetune.config import ExportDtype


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A job's output_dir, or one of its checkpoints.", readable=False)
    ],
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder for the model.", readable=False)],
    step: Annotated[str, typer.Option(metavar="N", help="A checkpoint's step, `last` or `best`.")] = "last",
    dtype: Annotated[ExportDtype | None, typer.Option(help="In place of the job's export.dtype.")] = None,
    merge: Annotated[bool | None, typer.Option(help="In place of the job's lora.merge.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="BASE", help="Where the job's base model is now, if it has moved.")
    ] = None,
) -> None:
    """Write a model from a job's checkpoint, in one process and little memory."""
    if not (step in ("last", "best") or (step.isascii() and step.isdecimal() and len(step) < 19)):
        raise ConfigError(f"--step should be a number, last or best, not {step!r}")
    if is_one_of_several():
        raise ConfigError("phalanx export runs in one process; start it without a launcher")
    from phalanx.cli.library_logs import silence_libraries

    silence_libraries()

    from phalanx.finetune.exporting import ExportOptions, export_checkpoint
    from phalanx.finetune.job_group import JobGroup

    options = ExportOptions(step=int(step) if step.isdecimal() else step, dtype=dtype, merge=merge, model=model)
    with closing(JobGroup()) as group:
        export_checkpoint(run.expanduser(), to.expanduser(), options, group)
