"""Converts each rank's record to spans of time: what it did, and where it waited within that.

Invariant: a rank's work spans do not overlap, and each wait lies inside one, as a trace requires.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from phalanx.diagnose.report.series import Column, Columns, known
from phalanx.errors import DataError
from phalanx.record import ring
from phalanx.record.decoding import MALFORMED, Operation, Record, RecordedStep, read_record
from phalanx.record.recorder import OUTSIDE

MICRO = 1_000_000  # times are whole microseconds
FORWARD, BACKWARD, WEIGHTS, UPDATE = "forward", "backward", "weight gradients", "reduce and update"
ENGINE, OWN, WAIT, STUCK = "other engine work", "outside the engine", "waiting", "wait that did not end"
INSTRUCTION = re.compile(r"(?:forward|backward|weights) of micro-batch (\d+) on stage (\d+)")
_KINDS = {"forward": FORWARD, "engine(...)": FORWARD, "backward": BACKWARD, "engine.backward()": BACKWARD}
_KINDS |= {"weights": WEIGHTS, "reduce": UPDATE, "update": UPDATE, "loading": OWN}
_BETWEEN = "between instructions"


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    name: str
    step: int


@dataclass
class Track:
    """One rank's timeline."""

    rank: int
    host: str
    steps: Columns  # the fields of `RecordedStep`
    work: list[Span]
    waits: list[Span]
    failure: Span | None
    has_left: bool
    schedule: str | None

    @property
    def last_move(self) -> int:
        """The time at which it raised its error, or began what it never finished."""
        return self.failure.start if self.failure else max(span.start for span in self.work[-1:] + self.waits[-1:])

    def shift(self, by: int) -> None:
        def moved(span: Span) -> Span:
            return span._replace(start=span.start + by, end=span.end + by)

        self.work, self.waits = list(map(moved, self.work)), list(map(moved, self.waits))
        self.failure = self.failure and moved(self.failure)
        self.steps["time"] += by / MICRO


def read_tracks(attempt: Path) -> dict[int, Track]:
    """Returns the tracks by rank, without unreadable records, on which the doctor remarks."""
    tracks = {}
    for path in sorted(attempt.glob("rank-*.record")):
        try:
            track = _track(read_record(path))
        except (DataError, OSError, *MALFORMED):
            continue
        if track.work:
            tracks[track.rank] = track
    _align_clocks(list(tracks.values()))
    return tracks


def by_step(tracks: list[Track], name: str) -> tuple[Column, Column]:
    """Returns the numbers of the last steps, and a table of one field with a row for each track."""
    numbers = np.unique(np.concatenate([track.steps["number"] for track in tracks]))[-ring.STEPS.lines :]
    table = np.full((len(tracks), len(numbers)), np.nan)
    for row, track in zip(table, tracks, strict=True):
        shown = np.isin(track.steps["number"], numbers)
        row[np.searchsorted(numbers, track.steps["number"][shown])] = track.steps[name][shown]
    return numbers, table


def _track(record: Record) -> Track:
    identity, heartbeat, ending, rows, events, is_cut = record
    # A step that was taken again, after a rollback or by a new engine, voids the earlier ones from its number on.
    lowest = accumulate((step.number for step in reversed(rows)), min, initial=math.inf)
    rows = [step for step, later in zip(reversed(rows), lowest, strict=False) if step.number < later][::-1]
    steps = dict(zip(RecordedStep._fields, np.array(rows, float).reshape(-1, len(RecordedStep._fields)).T, strict=True))
    failure = None
    if raised := ending.get("failure"):
        when, error = round(raised["time"] * MICRO), f"raised {raised['type']}: {raised['message']}"
        failure = Span(when, when, "failure", error.removesuffix(": "), int(raised["step"]))
    last_seen = max(round(heartbeat.time * MICRO), failure.start if failure else 0)
    work, waits = _spans(events, 0 if is_cut else last_seen)  # other work may be in the part that is lost
    schedule = next((str(event[4]) for event in reversed(events) if event[3] == "schedule"), None)
    return Track(int(identity.rank), str(identity.host), steps, work, waits, failure, "left" in ending, schedule)


def _spans(events: list[list[Any]], last_seen: int) -> tuple[list[Span], list[Span]]:
    """Returns the spans of work and of waiting.

    A rank waits from an operation's issue until the transport has taken it, and again from `wait` to `done`.
    """
    begun: list[tuple[int, str, int]] = []  # work lasts until the next begins
    waits: list[Span] = []
    operations: dict[int, list[Any]] = {}
    blocked: tuple[int, int, int] | None = None  # since when, in which operation and step
    now = 0

    def release(kind: str) -> None:
        nonlocal blocked
        if blocked and begun:
            since, number, step = blocked
            waits.append(Span(since, now, kind, _name(operations.get(number), in_full=kind == STUCK), int(step)))
        blocked = None

    for event in events:
        number, time, step, kind, detail = event[:5]
        now = max(now, round(time * MICRO))  # a clock may be set back
        if kind in ("call", "do"):
            release(WAIT)
            begun.append((now, str(detail), int(step)))
        elif kind == "op":
            operations[number] = event
            # A pipeline's transfers are not announced, and are no part of the instruction before them.
            if begun and _is_between_instructions(event) and INSTRUCTION.fullmatch(begun[-1][1]):
                release(WAIT)
                begun.append((now, _BETWEEN, int(step)))
            blocked = blocked or (now, number, step)
        elif kind == "wait":
            blocked = blocked or (now, detail, step)
        elif blocked and detail == blocked[1]:
            release(STUCK if kind == "failed" else WAIT)
    now = max(now, last_seen)
    release(STUCK)
    ends = [start for start, _, _ in begun[1:]] + [now]
    work = [Span(start, end, _kind(name), name, step) for (start, name, step), end in zip(begun, ends, strict=False)]
    return work, waits


def _is_between_instructions(event: list[Any]) -> bool:
    """The groups that split a layer communicate inside an instruction."""
    return event[7] in ("send", "receive", "exchange") and not str(event[4]).startswith(("expert", "context", "tensor"))


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    return OWN if name == OUTSIDE else _KINDS.get(name.partition(" ")[0], ENGINE)


def _name(event: list[Any] | None, *, in_full: bool) -> str:
    if event is None:
        return "an operation that has left the record"
    return str(Operation._make(event) if in_full else event[-1])


def _align_clocks(tracks: list[Track]) -> None:
    """Shifts each node whose steps end over half a step away from the first node's, since ranks end steps together."""
    if len(nodes := {track.host: track for track in reversed(tracks)}) < 2:
        return
    _, ends = by_step([tracks[0], *nodes.values()], "time")
    usual = np.median(tracks[0].steps["seconds"]) if len(tracks[0].steps["seconds"]) else math.inf
    for host, own in zip(nodes, ends[1:], strict=True):
        gaps = known(ends[0] - own)
        if len(gaps) and abs(gap := float(np.median(gaps))) > usual / 2:
            for track in (track for track in tracks if track.host == host):
                track.shift(round(gap * MICRO))
