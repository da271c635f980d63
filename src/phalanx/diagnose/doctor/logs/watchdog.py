"""Reads what NCCL's watchdog printed on each rank, and adapts it to the wait graph."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.logs.lines import LogLine, ProcessId
from phalanx.diagnose.doctor.majority import mismatch_finding
from phalanx.diagnose.doctor.wait_graph import OpId, Participants, WaitGraph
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


class _TimedOutWork(NamedTuple):
    line: LogLine
    rank_in_group: int
    sequence: str | None
    call: str


class _GroupStatus(NamedTuple):
    line: LogLine
    group: str
    enqueued: int
    completed: int


class NcclWatchdogLines:
    """Keeps each rank's first timed-out operation, and its first report of a group's counters."""

    def __init__(self) -> None:
        self._works: dict[int, _TimedOutWork] = {}
        self._statuses: dict[int, _GroupStatus] = {}
        self._awaits_zero: LogLine | None = None

    def read(self, line: LogLine) -> None:
        if work := _WORK.search(line.body):
            size = f" of {work[4]} elements" if work[4] and work[3] in _SAME_SIZE else ""
            rank = line.who.number if line.who and line.who.scope == "rank" else int(work[1])
            self._works.setdefault(rank, _TimedOutWork(line, int(work[1]), work[2], work[3] + size))
        elif (status := _STATUS.search(line.body)) and line.who and line.who.scope == "rank":
            self._statuses.setdefault(line.who.number, _GroupStatus(line, status[1], int(status[2]), int(status[3])))
        elif (setting_up := _SETTING_UP.search(line.body)) and line.who == ProcessId("rank", int(setting_up[1])):
            # A rank that has its own number in a group shares that with all lower ranks.
            self._awaits_zero = self._awaits_zero or line

    @classmethod
    def joined(cls, parts: Iterable["NcclWatchdogLines"]) -> "NcclWatchdogLines":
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
        """Returns the finding on the ranks that caused the timeout, if the lines show them."""
        return self._mismatch(step) or self._missing_ranks(step) or self._absent_zero(step)

    def _absent_zero(self, step: int | None) -> Finding | None:
        if not self._awaits_zero or self._works:
            return None
        summary = "Rank 0 never reached a group's first operation, for which it must hand out NCCL's id."
        return Finding("missing_rank", (0,), step, summary, ADVICE["missing_rank"], (self._awaits_zero.evidence,))

    def _mismatch(self, step: int | None) -> Finding | None:
        by_op: dict[tuple[str | None, str | None], dict[int, _TimedOutWork]] = defaultdict(dict)
        for rank, work in self._works.items():
            if work.sequence and work.call not in ("SEND", "RECV", "COALESCED"):
                by_op[self._statuses[rank].group if rank in self._statuses else None, work.sequence][rank] = work
        for (_, sequence), works in by_op.items():
            is_one_group = len({work.rank_in_group for work in works.values()}) == len(works)
            calls = {rank: work.call for rank, work in works.items()}
            if is_one_group and len(set(calls.values())) > 1:
                return mismatch_finding(str(sequence), calls, lambda rank: self._works[rank].line.evidence, step)
        return None

    def _missing_ranks(self, step: int | None) -> Finding | None:
        """Blames the idle ranks that have not issued the operation in which the others wait."""
        statuses = self._statuses
        waiting = {rank: each for rank, each in statuses.items() if each.enqueued > each.completed}
        # Some versions count transfers too, so the waiting ranks' counters may differ. The last one stands for all.
        witnesses = {each.group: each for each in waiting.values()}
        idle: dict[str, list[int]] = defaultdict(list)
        for rank, each in statuses.items():
            if each.enqueued == each.completed and rank not in self._works:
                idle[each.group].append(rank)

        def participants(op: OpId) -> Participants:
            return Participants([rank for rank in idle[op.group] if statuses[rank].enqueued < (op.sequence or 0)])

        blocked = {rank: [OpId(each.group, witnesses[each.group].completed + 1)] for rank, each in waiting.items()}
        culprits = set(WaitGraph(blocked, participants).culprits)
        if not culprits:
            return None
        example = next(each for rank, each in statuses.items() if rank in culprits)
        witness = witnesses[example.group]
        operation = f"Operation {witness.completed + 1} of group {witness.group}"
        summary = f"{operation} timed out, and {name_ranks(culprits)} never issued it."
        evidence = tuple(each.line.around(each.line.body.find("ast enqueued")) for each in (example, witness))
        return Finding("missing_rank", tuple(sorted(culprits)), step, summary, ADVICE["missing_rank"], evidence)
