"""Decides where records go. Each start of a job is an attempt, with a folder of its own in `<run folder>/records`."""

import os
import re
import shutil
import tempfile
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from phalanx.record.ring import ENDING, HEARTBEAT, MAGIC, read_region

RUN_DIR = "PHALANX_RUN_DIR"
LAUNCHER = "PHALANX_LAUNCHER"  # a launcher's own folder, where its ranks leave word for it
ATTEMPT = "PHALANX_ATTEMPT"  # the name that a launcher proposes
SERVERS = "PHALANX_SERVERS"  # how many parameter servers a launcher has started
WORKER_ENDED = "phalanx/worker ended"  # a key that it sets in their store
LINK, REPEATS = "records", "repeats"  # in the launcher's folder: the attempt's, and that a restart would not help
ALARM, DIAGNOSIS = "alarm", "diagnosis.txt"  # in an attempt's
TRAINER_FOLDER = "_phalanx"  # the run folder in a trainer's output_dir; uploads to the Hub leave such names out
KEPT = 10
_IDLE_SECONDS = 120  # a running job writes far more often
_TIME = "%Y%m%d-%H%M%S-%f"
_ATTEMPT = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{6}")


def new_attempt() -> str:
    """Returns the name for a new attempt. Names sort by time."""
    return f"{datetime.now(UTC):{_TIME}}-{uuid.uuid4().hex[:6]}"


def default_run_dir(*, spans_hosts: bool) -> Path:
    """Returns the run folder of a job that names none. Raises OSError.

    Nodes rarely share their temporary folder, but often share the one that a job starts in.
    """
    if spans_hosts and os.access(".", os.W_OK):
        return Path("phalanx-runs").absolute()
    folder = Path(tempfile.gettempdir()) / f"phalanx-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def attempt_folder(run_dir: Path, attempt: str) -> Path:
    folder = run_dir.expanduser().absolute() / "records" / attempt
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def ring_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.record"


def stack_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.stack"


def silence_path(folder: Path, rank: int) -> Path:
    """Returns the file for the stack of a rank that was silent outside the engine, and may have gone on."""
    return folder / f"rank-{rank:05}.silent.stack"


def attempts_in(records: Path) -> list[Path]:
    return sorted(path for path in records.iterdir() if _ATTEMPT.fullmatch(path.name)) if records.is_dir() else []


def prune(records: Path) -> None:
    """Removes all but the newest attempts, except those of jobs that may still run."""
    for folder in attempts_in(records)[:-KEPT]:
        with suppress(OSError):
            if all(time.time() - path.stat().st_mtime > _IDLE_SECONDS for path in (folder, *folder.iterdir())):
                shutil.rmtree(folder)


def run_folder_in(path: Path) -> Path:
    """Returns the run folder that a trainer keeps in its output folder, or else `path` itself."""
    return path / TRAINER_FOLDER if (path / TRAINER_FOLDER).is_dir() else path


def find_records(path: Path) -> Path | None:
    """Returns the folder of the attempt that `path` is in, or of the last to end among those that it holds."""
    if path.is_file():
        with path.open("rb") as file:
            return path.parent if file.read(len(MAGIC)) == MAGIC or path.suffix == ".record" else None
    path = run_folder_in(path)
    inside, below = (sorted(attempts_in(each), key=_last_heard_of)[::-1] for each in (path, path / "records"))
    for folder in (path, *inside, *below):
        if any(folder.glob("rank-*.record")) or any(folder.glob("launcher-*.json")):
            return folder
    return None


def _last_heard_of(folder: Path) -> str:
    """Returns an attempt's last sign of life, formatted like its name. A rank's child job is newer, but ends sooner."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        with min(folder.glob("rank-*.record")).open("rb") as file:
            head = file.read(ENDING.end)
        failure = dict(*read_region(head, ENDING)).get("failure", {})
        seconds = max(read_region(head, HEARTBEAT)[0][0], failure.get("time", 0))
        return max(folder.name, f"{datetime.fromtimestamp(seconds, UTC):{_TIME}}")
    return folder.name
