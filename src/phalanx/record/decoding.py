"""Decodes one rank's record into plain values, for the doctor and the report."""

import math
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from phalanx.errors import DataError
from phalanx.record import ring
from phalanx.record.attempt import Identity
from phalanx.record.recorder import SERVED

MOST_RANKS = 1 << 17
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_OF_WORK = ("call", "do", "schedule")  # the other events are of operations


class Operation(NamedTuple):
    """The event with which a rank announces a collective or a transfer."""

    number: int
    time: float
    step: int
    event: str
    group: str
    who: str | list[int]
    sequence: int
    kind: str
    peer: int | None
    shape: list[int]
    dtype: str
    what: str

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("send", "receive")

    @property
    def is_served(self) -> bool:
        """Whether it also needs ranks outside its group: parameter servers."""
        return self.group.startswith(SERVED)

    @property
    def group_name(self) -> str:
        return self.group.partition("#")[0]

    @property
    def elements(self) -> int:
        """What its ranks must agree on: the size of the tensor, or for an all-to-all that of a row."""
        return math.prod(self.shape[1:] if self.kind == "all_to_all" else self.shape)

    @property
    def members(self) -> range | list[int]:
        return range(*map(int, self.who.split(":"))) if isinstance(self.who, str) else self.who

    def pair(self, rank: int) -> tuple[int | None, int | None] | None:
        """Returns the sender and the receiver of a transfer that `rank` issued, and None for a collective."""
        if not self.is_transfer:
            return None
        return (rank, self.peer) if self.kind == "send" else (self.peer, rank)

    def __str__(self) -> str:
        peer = "" if self.peer is None else f" {'to' if self.kind == 'send' else 'from'} rank {self.peer}"
        size = "" if self.kind == "exchange" else f" of {self.dtype} {self.shape}{peer}"
        if self.kind == "all_to_all":  # each pair of ranks has its own number of rows
            size = f" of {self.dtype} rows {self.shape[1:]}"
        return f"{self.what} ({self.kind}{size}, number {self.sequence} of group '{self.group_name}')"


class RecordedStep(NamedTuple):
    number: int
    role: int | None
    time: float
    seconds: float
    waited: float
    memory: int
    device_memory: int | None
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None


class Heartbeat(NamedTuple):
    time: float = 0
    quiet: float = 0
    memory: int = 0
    device_memory: int | None = None


class Record(NamedTuple):
    identity: Identity
    heartbeat: Heartbeat
    ending: dict[str, Any]
    steps: list[RecordedStep]  # by their time
    events: list[list[Any]]  # by their number, which each begins with; then come its time, step, kind and details
    is_cut: bool  # it then has no operations, since they may have ended in the part that is lost


def read_record(path: Path) -> Record:
    """Reads a record. Raises `DataError`, `OSError`, or one of `MALFORMED` for whole lines that no recorder wrote."""
    data = ring.read_file(path)
    identities, heartbeat, ending = (
        ring.read_region(data, part) for part in (ring.IDENTITY, ring.HEARTBEAT, ring.ENDING)
    )
    if not identities:
        raise DataError(f"{path}: it is cut short or damaged")
    identity = Identity(**identities[0])
    if not 0 <= identity.rank < identity.size <= MOST_RANKS:
        raise DataError(f"{path}: it speaks of rank {identity.rank} of {identity.size}")
    steps = sorted((RecordedStep(*row) for row in ring.read_region(data, ring.STEPS)), key=attrgetter("time"))
    events = sorted(ring.read_region(data, ring.EVENTS), key=itemgetter(0))
    if is_cut := len(data) < ring.EVENTS.end:
        events = [event for event in events if event[3] in _OF_WORK]
    return Record(identity, Heartbeat(*heartbeat[0] if heartbeat else ()), dict(*ending), steps, events, is_cut)
