"""Writes the page and the trace. Each file is replaced atomically."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from phalanx.diagnose.report.page import render
from phalanx.diagnose.report.run import read_run
from phalanx.diagnose.report.trace import trace_lines
from phalanx.errors import ConfigError


def write_report(folder: Path, page: Path) -> list[Path]:
    """Writes the page, and the trace if the run has records, and returns their paths. Raises `phalanx.Error`."""
    if page.suffix.lower() not in (".html", ".htm"):  # so that a typo never replaces the metrics
        raise ConfigError(f"--output: {page} does not end in .html")
    run = read_run(folder)
    trace = page.with_suffix(".trace.json") if run.tracks else None
    _write(page, [render(run, trace)])
    if trace:
        _write(trace, trace_lines(run))
    return [page, trace] if trace else [page]


def _write(path: Path, pieces: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}; --output names another place") from None
    finally:
        with suppress(OSError):
            draft.unlink()
