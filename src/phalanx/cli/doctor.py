"""`phalanx doctor`."""

from pathlib import Path
from typing import Annotated

import typer

PROBLEM = 1


def doctor(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="A run folder, Flight Recorder dumps or logs of one job. - is standard input.",
            readable=False,
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Explain why a job hung, crashed or diverged."""
    from phalanx.diagnose.doctor import examine
    from phalanx.diagnose.doctor.formatting import render, to_json

    verdict = examine(paths)
    print(to_json(verdict) if as_json else render(verdict))
    raise typer.Exit(PROBLEM if verdict.status == "problem" else 0)
