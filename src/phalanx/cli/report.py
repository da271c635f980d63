"""`phalanx report`."""

import gc
from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A job's output_dir, or a run folder.", readable=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PAGE.html", help="In place of DIR/report.html.")
    ] = None,
) -> None:
    """Draw a run as one HTML page, with a trace for Perfetto."""
    from phalanx.diagnose.doctor.formatting import printable
    from phalanx.diagnose.report import write_report

    gc.disable()  # a million events and no cycle: looking for one would take a quarter of the time
    for path in write_report(folder, output or folder / "report.html"):
        print(printable(str(path)))
