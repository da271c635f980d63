"""Compares what NCCL's watchdog printed on each rank, to get from those that waited to the one they waited for."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.logs.lines import Line, Who
from phalanx.diagnose.doctor.majority import dissenters
from phalanx.errors import name_ranks

CUES = ("timeout: WorkNCCL(", "ast enqueued NCCL work", "ast enqueued work", "ncclUniqueId from [")

_WORK = re.compile(
    r"\[Rank (\d{1,7})\] Watchdog caught .*?\((?:SeqNum=(\d{1,18}), )?OpType=(\w+)(?:, NumelIn=(\d+), NumelOut=\d+)?"
)
_STATUS = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?(\w+)\S* Rank \d+\].*ast enqueued (?:NCCL )?work: (-?\d{1,18}), "
    r"last completed (?:NCCL )?work: (-?\d{1,18})"
)
_SETTING_UP = re.compile(r"\[(\d{1,7})\] is setting up NCCL .* by key '\d+'.*[Tt]imeout")
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


class _Work(NamedTuple):
    line: Line
    rank_in_group: int
    sequence: str | None
    call: str


class _Status(NamedTuple):
    line: Line
    group: str
    enqueued: int
    completed: int


class Watchdogs:
    def __init__(self) -> None:
        self._works: dict[int, _Work] = {}
        self._statuses: dict[int, _Status] = {}
        self._awaits_zero: Line | None = None

    def read(self, line: Line) -> None:
        if work := _WORK.search(line.body):
            size = f" of {work[4]} elements" if work[4] and work[3] in _SAME_SIZE else ""
            rank = line.who.number if line.who and line.who.scope == "rank" else int(work[1])
            self._works.setdefault(rank, _Work(line, int(work[1]), work[2], work[3] + size))
        elif (status := _STATUS.search(line.body)) and line.who and line.who.scope == "rank":
            self._statuses.setdefault(line.who.number, _Status(line, status[1], int(status[2]), int(status[3])))
        elif (setting_up := _SETTING_UP.search(line.body)) and line.who == Who("rank", int(setting_up[1])):
            # A rank that has its own number in a group shares that with all lower ranks.
            self._awaits_zero = self._awaits_zero or line

    @classmethod
    def joined(cls, parts: Iterable["Watchdogs"]) -> "Watchdogs":
        whole = cls()
        for part in parts:
            whole._works |= part._works
            whole._statuses |= part._statuses
            whole._awaits_zero = whole._awaits_zero or part._awaits_zero
        return whole

    def describe(self) -> str:
        if not self._works:
            return ""
        first = next(iter(self._works.values()))
        return f" It was {first.call}" + (f", number {first.sequence}." if first.sequence else ".")

    def culprit(self, step: int | None) -> Finding | None:
        return self._mismatch(step) or self._laggard(step) or self._absent_zero(step)

    def _absent_zero(self, step: int | None) -> Finding | None:
        if not self._awaits_zero or self._works:
            return None
        summary = "Rank 0 never reached a group's first operation, for which it must hand out NCCL's id."
        return Finding("missing_rank", (0,), step, summary, ADVICE["missing_rank"], (self._awaits_zero.evidence,))

    def _mismatch(self, step: int | None) -> Finding | None:
        places: dict[tuple[str | None, str | None], dict[int, _Work]] = defaultdict(dict)
        for rank, work in self._works.items():
            if work.sequence and work.call not in ("SEND", "RECV", "COALESCED"):
                places[self._statuses[rank].group if rank in self._statuses else None, work.sequence][rank] = work
        for (_, sequence), works in places.items():
            is_one_group = len({work.rank_in_group for work in works.values()}) == len(works)
            odd, sides = dissenters({rank: work.call for rank, work in works.items()})
            if odd and is_one_group:
                told = ", but ".join(f"{call} on {name_ranks(ranks)}" for call, ranks in sides[:3])
                evidence = tuple(works[ranks[0]].line.evidence for _, ranks in sides[:3])
                kind = "collective_mismatch"
                return Finding(kind, odd, step, f"Operation {sequence} is {told}.", ADVICE[kind], evidence)
        return None

    def _laggard(self, step: int | None) -> Finding | None:
        """A rank that did not time out, has finished all that it issued, and has not issued what others wait in."""
        waits = {each.group: each for rank, each in self._statuses.items() if each.enqueued > each.completed}
        late = {
            rank: each
            for rank, each in self._statuses.items()
            if rank not in self._works and each.group in waits
            if each.enqueued == each.completed <= waits[each.group].completed
        }
        if not late:
            return None
        example = next(iter(late.values()))
        wait = waits[example.group]
        summary = (
            f"Operation {wait.completed + 1} of group {wait.group} timed out, and {name_ranks(late)} never issued it."
        )
        evidence = tuple(each.line.around(each.line.body.find("ast enqueued")) for each in (example, wait))
        return Finding("missing_rank", tuple(sorted(late)), step, summary, ADVICE["missing_rank"], evidence)
