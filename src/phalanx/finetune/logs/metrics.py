"""Brings `metrics.jsonl` and `samples.jsonl` back to the step that a job goes on from.

Invariant: only steps that will be taken again, and a last line that was cut short, go without a copy.
"""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path

from phalanx.checkpoint.safetensors_writer import sync


def rewind(path: Path, recorded: int, say: Callable[[str], object]) -> None:
    """Leaves the lines of the steps up to `recorded`."""
    path.touch()
    text = path.read_bytes()
    lines = text.splitlines(keepends=True)
    steps = list(map(_step_of, lines))
    kept = b"".join(
        line.rstrip(b"\r\n") + b"\n" for line, step in zip(lines, steps, strict=True) if step and step <= recorded
    )
    if any(step is None and not _is_partial_line(line) for line, step in zip(lines, steps, strict=True)):
        _replace(copy := unused_name(path), text)
        say(f"warning: {path} had lines that are not steps of this job; the file as it was is now {copy}")
    if text.startswith(kept):  # this needs no free space
        os.truncate(path, len(kept))
    else:
        _replace(path, kept)
    if missing := sorted(set(range(1, recorded + 1)).difference(steps)):
        say(f"warning: {path} lacks {len(missing):,} of the {recorded:,} steps so far, the first being {missing[0]}")


def rewind_samples(path: Path, recorded: int) -> None:
    if path.exists():
        lines = path.read_bytes().splitlines(keepends=True)
        kept = [line for line in lines if (_step_of(line) or 0) <= recorded and not _is_partial_line(line)]
        if kept != lines:
            _replace(path, b"".join(kept))


def unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _step_of(line: bytes) -> int | None:
    try:
        step = float(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError, OverflowError):
        return None
    return int(step) if step >= 1 and step.is_integer() else None


def _is_partial_line(line: bytes) -> bool:
    """Returns whether a line is blank, or what a kill or a full disk left of a step's."""
    start, rest = b'{"step": ', line.strip(b"\0")
    return not rest.strip() or (start.startswith(rest[: len(start)]) and not line.endswith((b"\r", b"\n")))


def _replace(path: Path, text: bytes) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(text)
    sync(draft)
    draft.replace(path)
    sync(path.parent)
