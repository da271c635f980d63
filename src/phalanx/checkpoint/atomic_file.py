"""Replaces a single file, so that a kill or a power cut leaves either the old one or the new one."""

from collections.abc import Callable
from pathlib import Path

from phalanx.checkpoint.safetensors_writer import sync
from phalanx.record import recorder


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a hidden file beside `path`, and renames it once its bytes are on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with recorder.busy():
            write(draft)
            sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
