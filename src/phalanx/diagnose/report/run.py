"""Loads a run's metrics, records and verdict. What is missing or damaged becomes a remark, and the rest is drawn."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from phalanx.diagnose.doctor import examine
from phalanx.diagnose.doctor.findings import Verdict
from phalanx.diagnose.report.series import NAMES, Columns, read_columns
from phalanx.diagnose.report.tracks import Track, by_step, read_tracks
from phalanx.errors import DataError
from phalanx.record import find_records
from phalanx.record.folders import attempts_in, run_folder_in

_MOST_COPIES = 4
_MOST_EARLIER_RECORDS = 256  # that the doctor reads to explain the earlier starts
_SETTINGS_BYTES = 1 << 16


@dataclass(frozen=True)
class EarlierAttempt:
    folder: Path
    ranks: int
    verdict: Verdict | None


@dataclass
class RunData:
    folder: Path
    metrics: Columns
    verdict: Verdict = Verdict("unknown")  # noqa: RUF009
    is_from_records: bool = False  # whether the metrics are only the records' last steps
    given_up: dict[str, Columns] = field(default_factory=dict)  # steps that were taken again, by their file
    attempt: Path | None = None  # the attempt that `tracks` are of
    tracks: dict[int, Track] = field(default_factory=dict)
    earlier: list[EarlierAttempt] = field(default_factory=list)  # newest first
    settings: str = ""
    remarks: list[str] = field(default_factory=list)

    @property
    def culprits(self) -> list[int]:
        return list(dict.fromkeys(rank for finding in self.verdict.findings for rank in finding.ranks))


def read_run(folder: Path) -> RunData:
    """Loads a run folder. Raises `DataError` if it has neither metrics nor records."""
    try:
        folder = run_folder_in(folder)
        metrics = folder / "metrics.jsonl"
        if folder.is_file():
            raise DataError(f"{folder} is a file; name a job's output_dir, or a run folder")
        folder.stat()
        newest = find_records(folder)
        if not (newest or metrics.exists()):
            raise DataError(f"{folder} has no metrics.jsonl and no records; name a job's output_dir, or a run folder")
        lines = metrics.read_bytes().splitlines() if metrics.exists() else []
    except OSError as error:
        raise DataError(f"{error.filename or folder}: {error.strerror or error}") from None
    # The doctor takes as long as all the rest. A pool would need /dev/shm, which the run may have filled.
    inbox, outbox = Pipe(duplex=False)
    with inbox:
        with outbox:
            doctor = Process(target=_send_verdict, args=(folder, outbox), daemon=True)
            doctor.start()
        run = _read(folder, lines, newest)
        run.verdict = inbox.recv()
    doctor.join()
    return run


def _send_verdict(folder: Path, outbox: Connection) -> None:
    outbox.send(_verdict(folder))


def _read(folder: Path, lines: list[bytes], newest: Path | None) -> RunData:
    columns, damaged = read_columns(lines)
    run = RunData(Path(os.path.abspath(folder)), columns)
    if os.path.exists(folder / "model" / "phalanx.json"):
        run.remarks.append(f"the job finished, and its model is in {run.folder / 'model'}")
    if damaged:
        run.remarks.append(f"lines of metrics.jsonl that are cut short or no step, and are left out: {damaged:,}")
    with suppress(OSError), (folder / "resolved.yaml").open(encoding="utf-8", errors="replace") as file:
        run.settings = file.read(_SETTINGS_BYTES)
    if len(columns["step"]):
        _add_given_up(run, set(lines))
    if newest:
        _add_records(run, newest, [] if newest == folder else attempts_in(newest.parent))
    return run


def _verdict(folder: Path) -> Verdict:
    try:
        return examine([folder])
    except DataError as error:
        return Verdict("unknown", remarks=(str(error),))


def _add_given_up(run: RunData, kept: set[bytes]) -> None:
    """Adds the steps that rollbacks discarded, from the numbered copies of the metrics.

    A rollback's copy begins with the same line or, if the job went back to its start, with the same loss. That loss
    alone proves nothing, since an earlier job with another learning rate has it too.
    """
    names = (re.fullmatch(r"metrics\.([0-9]+)\.jsonl", path.name) for path in run.folder.glob("metrics.*.jsonl"))
    for name in sorted(filter(None, names), key=lambda name: int(name[1]))[-_MOST_COPIES:]:
        with suppress(OSError):
            lines = (run.folder / name[0]).read_bytes().splitlines()
            first, _ = read_columns(lines[:1])
            is_alike = run.metrics["loss"][0] in first["loss"] or run.metrics["left_out"][0] == 1
            if kept.intersection(lines[:1]) or (is_alike and (run.metrics["left_out"] == 1).any()):
                run.given_up[name[0]], _ = read_columns(line for line in lines if line not in kept)


def _add_records(run: RunData, newest: Path, attempts: list[Path]) -> None:
    """Adds the timelines of the newest attempt that did any work, and the verdicts on the earlier attempts."""
    earlier = [folder for folder in reversed(attempts) if folder < newest]
    for folder in (newest, *earlier):
        if tracks := read_tracks(folder):
            run.attempt, run.tracks = folder, tracks
            break
    if run.attempt and (lost := _ranks_in(run.attempt) - len(run.tracks)):
        run.remarks.append(f"records that are damaged or hold no work, and so have no timeline: {lost:,}")
    if run.attempt not in (None, newest):
        run.remarks.append("the newest start recorded no work, so the timelines are those of an earlier one")
    budget = _MOST_EARLIER_RECORDS
    for folder in earlier:
        ranks = _ranks_in(folder)
        budget -= ranks
        run.earlier.append(EarlierAttempt(folder, ranks, _verdict(folder) if budget >= 0 else None))
    if run.tracks and not len(run.metrics["step"]):
        run.metrics, run.is_from_records = _metrics_of(list(run.tracks.values())), True


def _ranks_in(attempt: Path) -> int:
    return len(list(attempt.glob("rank-*.record")))


def _metrics_of(tracks: list[Track]) -> Columns:
    """Builds metrics from the steps in the records, for a run that wrote none."""

    def highest(name: str) -> np.ndarray:
        return np.fmax.reduce(by_step(tracks, name)[1])

    steps, on_device = by_step(tracks, "number")[0], highest("device_memory")
    return {
        **{name: np.full(len(steps), np.nan) for name in NAMES},
        **{name: highest(name) for name in ("loss", "grad_norm", "lr", "seconds")},
        "step": steps,
        "peak_memory_bytes": on_device if (on_device > 0).any() else highest("memory"),
    }
