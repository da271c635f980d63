"""Loads the records in an attempt's folder. A damaged file becomes a remark, since its rank may be the culprit."""

import json
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from phalanx.diagnose.doctor.findings import Evidence
from phalanx.errors import DataError
from phalanx.record import ring
from phalanx.record.attempt import Identity, host_mark, process_mark
from phalanx.record.decoding import MALFORMED, MOST_RANKS, Heartbeat, Operation, RecordedStep, read_record
from phalanx.record.folders import ALARM, stack_path

_SILENT_SECONDS = 90  # a network file system shows another node's writes this late
_STACK_BYTES = 1 << 20
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Frame = tuple[str, int, str]  # file, line, function


@dataclass
class RankRecord:
    """One rank's record, replayed to find what the rank was last doing and which operations are unfinished."""

    path: Path
    identity: Identity
    heartbeat: Heartbeat
    ending: dict[str, Any]
    steps: list[RecordedStep]
    is_cut: bool
    operations: list[Operation] = field(default_factory=list)
    unfinished: dict[int, tuple[Operation, str]] = field(default_factory=dict)  # with the last event of each
    calls: list[tuple[int, str]] = field(default_factory=list)  # the engine's, by their event's number
    doing: tuple[int | None, str] = (None, "its start")
    step: int | None = None

    @classmethod
    def read(cls, path: Path) -> "RankRecord":
        record = read_record(path)
        rank = cls(path, record.identity, record.heartbeat, record.ending, record.steps, record.is_cut)
        for event in record.events:
            rank._add(event)
        return rank

    def _add(self, event: list[Any]) -> None:
        number, _, step, kind, detail = event[:5]
        self.step = step or None
        if kind == "op":
            self.operations.append(operation := Operation._make(event))
            self.unfinished[number] = operation, "wait"
        elif kind == "done":
            self.unfinished.pop(detail, None)
        elif kind in ("call", "do"):
            self.doing = number, detail
            if kind == "call":
                self.calls.append((number, detail))
        elif detail in self.unfinished:
            self.unfinished[detail] = self.unfinished[detail][0], kind

    @property
    def failure(self) -> dict[str, Any] | None:
        return self.ending.get("failure")

    @property
    def has_ended(self) -> bool:
        """Whether its own record says that it has ended."""
        return bool(self.ending.keys() & {"left", "alarm", "failure"})

    @property
    def has_failed_wait(self) -> bool:
        return any(state == "failed" for _, state in self.unfinished.values())

    @cached_property
    def is_running(self) -> bool:
        identity = self.identity
        if identity.host_mark and identity.host_mark == host_mark():
            return identity.process_mark == process_mark(identity.pid)
        return time.time() - self.heartbeat.time < _SILENT_SECONDS

    def stack(self) -> list[Frame]:
        """Returns the main thread's saved stack, outermost frame first. Python writes that thread last."""
        try:
            with stack_path(self.path.parent, self.identity.rank).open(errors="replace") as file:
                text = file.read(_STACK_BYTES)
        except OSError:
            return []
        main = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", text)[-1]
        return [(path, int(line), name) for path, line, name in _FRAME.findall(main)][::-1]

    def cite(self, number: int | None, text: object) -> Evidence:
        return Evidence(str(self.path), number, str(text))


@dataclass
class JobRecords:
    """The records of one attempt: those of its ranks, and the notes of its launchers."""

    folder: Path
    size: int = 0
    ranks: dict[int, RankRecord] = field(default_factory=dict)
    exits: dict[int, tuple[int, Path]] = field(default_factory=dict)  # codes that a launcher saw before it ended ranks
    ended_by_launcher: set[int] = field(default_factory=set)
    signal: str | None = None  # that a launcher received
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def has_failures(self) -> bool:
        return any(rank.failure or rank.has_failed_wait for rank in self.ranks.values())

    @cached_property
    def quiet(self) -> float:
        """The seconds for which no rank had made progress when the records end."""
        heartbeats = [rank.heartbeat for rank in self.ranks.values() if "left" not in rank.ending]
        return max((heartbeat.quiet for heartbeat in heartbeats), default=0)

    @cached_property
    def last_heartbeats(self) -> dict[str, float]:
        """The time of the last heartbeat on each node, since the nodes' clocks differ."""
        by_time = sorted(self.ranks.values(), key=lambda rank: rank.heartbeat.time)
        return {rank.identity.host: rank.heartbeat.time for rank in by_time}

    def is_seen(self, number: int) -> bool:
        """Returns whether this rank's node writes its records to this folder."""
        firsts = ((rank.identity.rank - rank.identity.local_rank, rank.identity) for rank in self.ranks.values())
        is_alone = self.size - len(self.ranks) == 1
        return is_alone or any(first <= number < first + identity.local_size for first, identity in firsts)

    @cached_property
    def is_alarmed(self) -> bool:
        return (self.folder / ALARM).exists() or any("alarm" in rank.ending for rank in self.ranks.values())

    def add_launcher(self, path: Path) -> None:
        with path.open("rb") as file:
            note = json.loads(file.read(ring.MOST_BYTES))
        if note["format"] != ring.FORMAT:
            raise DataError(f"{path}: it has format {note['format']!r}")
        self.exits |= {int(rank): (int(code), path) for rank, code in note["exits"].items()}
        self.ended_by_launcher.update(map(int, note["ended"]))
        self.size = max(self.size, min(note["size"], MOST_RANKS))
        self.signal = self.signal or note["signal"]


def read_job(folder: Path) -> JobRecords:
    """Loads an attempt's folder. Raises `DataError` if nothing in it can be read."""
    job = JobRecords(folder)
    for path in [*sorted(folder.glob("rank-*.record")), *sorted(folder.glob("launcher-*.json"))]:
        try:
            if path.suffix == ".json":
                job.add_launcher(path)
            else:
                rank = RankRecord.read(path)
                job.ranks[rank.identity.rank], job.size = rank, max(job.size, rank.identity.size)
                if rank.is_cut:
                    job.remarks.append(f"{path}: it is cut short")
        except DataError as error:
            job.remarks.append(str(error))
        except OSError as error:
            job.remarks.append(f"{path}: {error.strerror or error}")
        except MALFORMED:
            job.remarks.append(f"{path}: it is damaged")
    if not job.size:
        raise DataError(job.remarks[0] if job.remarks else f"{folder}: it holds no records")
    return job
