"""The `phalanx` command. Each subcommand imports what it needs when it runs, so that `--help` imports no torch."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.bpslaunch import bpslaunch
from phalanx.cli.convert import convert
from phalanx.cli.doctor import doctor
from phalanx.cli.export import export
from phalanx.cli.launch.flags import Flags, with_flags
from phalanx.cli.launch.launcher import REFUSED, is_one_of_several, launch, plan_launch
from phalanx.cli.plan import plan
from phalanx.cli.report import report
from phalanx.errors import ClusterError, ConfigError, Error, escaped_lines
from phalanx.record.exits import report_failure

app = typer.Typer(
    help="Train a PyTorch model on many processes, with the numbers of one.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PARSING = {"ignore_unknown_options": True, "token_normalize_func": lambda name: name.replace("_", "-")}


@app.command(context_settings=_PARSING)
@with_flags
def train(
    job: Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job's settings.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in epochs=3.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare the first steps with plain PyTorch's.")] = False,
    preview: Annotated[bool, typer.Option("--preview", help="Show a few samples and their trained tokens.")] = False,
    *,
    flags: Flags,
) -> None:
    """Fine-tune a causal language model."""
    from phalanx.cli.jobs import open_job
    from phalanx.cli.preview import show_preview
    from phalanx.cli.rank import run_job
    from phalanx.cli.startup import announce, check_data_on_node

    overrides = overrides or []
    for argument in [job, *overrides]:
        _refuse_option(argument)
    if preview:
        if check:
            raise ConfigError("--preview trains nothing, so --check has nothing to compare; give one of them")
        return show_preview(open_job(job, overrides).job)
    # Ranks skip this. They inherit the variables that their launcher has read, and report an error together.
    if flags.given or not is_one_of_several():
        flags = flags.with_variables()
        check_data_on_node(open_job(job, overrides).job.data, flags)
    announce(job, flags)
    if not flags.given:
        raise typer.Exit(run_job(job, overrides, check=check))
    ranks, nodes = plan_launch(flags, flags.given[0], "remove it")
    command = ["-P", "-m", "phalanx", "train", job, *overrides]
    if check:
        command.append("--check")
    raise typer.Exit(launch(command, ranks, nodes, flags, is_job=True))


@app.command(context_settings={**_PARSING, "allow_interspersed_args": False})
@with_flags
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    *,
    flags: Flags,
    servers: Annotated[int, typer.Option(min=0, metavar="K", help="Parameter servers, in the whole job.")] = 0,
    engine: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run every Trainer on the engine, with this config.")
    ] = None,
) -> None:
    """Run a script on several processes."""
    _refuse_option(script)
    flags = flags.with_variables()
    ranks, nodes = plan_launch(flags, "phalanx run", "run the script itself", servers)
    if ranks and not Path(script).is_file():
        raise ConfigError(f"{script}: no such file")
    command = [script, *(arguments or [])]
    if engine is not None:
        from phalanx.integrations.config_source import TrainerConfig

        TrainerConfig(engine)  # a mistake in it is reported once, before any rank starts
        command = ["-P", "-m", "phalanx.cli.engine_script", engine, *command]
    raise typer.Exit(launch(command, ranks, nodes, flags, servers=servers))


app.command()(export)
app.command()(plan)
app.command()(doctor)
app.command()(report)
app.command()(convert)
app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})(bpslaunch)


def _refuse_option(argument: str) -> None:
    option = argument.partition("=")[0]
    if option.startswith("-"):
        raise ConfigError(f"unknown option {option}; --help lists them")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="phalanx")
    except Error as error:
        print(escaped_lines(f"phalanx: {error}"), file=sys.stderr, flush=True)
        report_failure(error)
        sys.exit(1 if isinstance(error, ClusterError) else REFUSED)
