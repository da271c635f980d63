"""The `phalanx` command. Each subcommand imports what it needs when it runs, so that `--help` imports no torch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.launch import REFUSED, is_rank, launch, refuse_second_launch
from phalanx.errors import ClusterError, ConfigError, Error

app = typer.Typer(
    help="Train a PyTorch model on many processes, with the numbers of one.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_UNBUILT_OF_TRAIN = ("--check", "--preview")
_UNBUILT_OF_RUN = ("--servers", "--run-dir")
_MULTI_HOST = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--rdzv-", "--max-restarts", "--local-addr")


@app.command(context_settings={"ignore_unknown_options": True})
def train(
    job: Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job's settings.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in epochs=3.")] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Processes to start on this host.")] = None,
) -> None:
    """Fine-tune a causal language model."""
    from phalanx.cli.rank import run_job
    from phalanx.finetune.job import read_job

    overrides = overrides or []
    for argument in [job, *overrides]:
        _refuse_option(argument, _UNBUILT_OF_TRAIN)
    if nproc is not None:
        refuse_second_launch("--nproc", "remove it")
    if is_rank():
        raise typer.Exit(run_job(job, overrides))
    read_job(job, overrides)  # before any process pays for importing torch
    if nproc is None:
        raise typer.Exit(run_job(job, overrides))
    raise typer.Exit(launch(["-P", "-m", "phalanx", "train", job, *overrides], nproc, is_job=True))


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this host.")] = 1,
) -> None:
    """Run a script on several processes."""
    _refuse_option(script, _UNBUILT_OF_RUN)
    refuse_second_launch("phalanx run", "run the script itself")
    if not Path(script).is_file():
        raise ConfigError(f"{script}: no such file")
    raise typer.Exit(launch([script, *(arguments or [])], nproc))


def _refuse_option(argument: str, unbuilt: Sequence[str]) -> None:
    option = argument.partition("=")[0]
    spelled = option.replace("_", "-")
    if spelled in unbuilt:
        raise ConfigError(f"this version of Phalanx does not support {option}")
    if spelled.startswith(_MULTI_HOST):
        raise ConfigError(f"this version of Phalanx does not support {option}; for several hosts, use torchrun")
    if option.startswith("-"):
        raise ConfigError(f"unknown option {option}; the only one is --nproc")


def main() -> None:
    try:
        app(prog_name="phalanx")
    except Error as error:
        print(f"phalanx: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ClusterError) else REFUSED)
