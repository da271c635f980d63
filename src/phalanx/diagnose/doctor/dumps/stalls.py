"""Follows who waits for whom, across groups, to the ranks that wait for nobody or only for each other.

A rank waits in its head: the first operation that is really unfinished. The host issues many more behind it. An
operation waits for each rank that has not issued it, or has another head.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.dumps.job import Job
from phalanx.diagnose.doctor.dumps.schema import Operation
from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.majority import dissenters
from phalanx.diagnose.doctor.wait_graph import dead_ends
from phalanx.errors import name_ranks


class _Meeting(NamedTuple):
    group: str
    sequence: int | None = None  # of a collective
    pair: tuple[int | None, int | None] | None = None  # of a transfer: its sender and receiver


class _Roll(NamedTuple):
    absent: list[int]  # the ranks whose dumps show that they have not issued a collective
    is_over: bool  # all have issued it, and one has finished it


class Stalls:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._roll, self._reached = cache(self._call_roll), cache(self._find_reached)
        self._inside: dict[_Meeting, dict[int, Operation]] = {}
        self._waits: dict[int | _Meeting, list[int] | list[_Meeting]] = {}
        for rank in sorted(job.dumps):
            meetings = []
            for operation in self._head(rank):
                meetings.append(meeting := self._meeting(rank, operation))
                self._inside.setdefault(meeting, {}).setdefault(rank, operation)
            if meetings:
                self._waits[rank] = meetings
        for meeting in self._inside:
            self._waits[meeting] = self._awaited(meeting)

    def findings(self) -> list[Finding]:
        ends = dead_ends(self._waits)
        alone = [node for end in ends if len(end) == 1 for node in end]
        ranks = sorted(node for node in alone if isinstance(node, int))
        found = [self._missing(ranks)] if ranks else []
        found += [self._deadlock(end) for end in ends if len(end) > 1][:2]
        full = [node for node in alone if isinstance(node, _Meeting)]
        return found or ([self._unfinished(full)] if full else [])

    def _meeting(self, rank: int, operation: Operation) -> _Meeting:
        if not operation.is_transfer:
            return _Meeting(operation.group, operation.sequence)
        peer = self._job.peer(rank, operation)
        return _Meeting(operation.group, None, (rank, peer) if operation.name == "send" else (peer, rank))

    def _head(self, rank: int) -> list[Operation]:
        """A rank whose watchdog has stopped shows operations as unfinished that others have finished with it."""
        dump = self._job.dumps[rank]
        first = None
        for index, each in enumerate(dump.operations):
            if each.is_done:  # one that failed is retired too, and one that completed shows only a later dump
                may_have_failed = each.group in dump.gloo or each.state != "completed"
                if may_have_failed and each.group not in self._job.mixed and each.sequence > self._reached(each.group):
                    return [each]
            elif each.is_transfer or not self._roll(each.group, each.sequence).is_over:
                first = index if first is None else first
                if not each.is_transfer and first == index and self._roll(each.group, each.sequence).absent:
                    break
            else:
                first = None
        if first is None:
            return []
        head, *rest = dump.operations[first:]
        batch = [
            each
            for each in rest
            if each.is_transfer and (each.group, each.sequence) == (head.group, head.sequence) and not each.is_done
        ]
        return [head, *batch] if head.is_transfer else [head]

    def _find_reached(self, group: str) -> int:
        """The last collective that every rank of the group issued."""
        issued = (self._job.issued(rank, group) for rank in self._job.members[group] if rank in self._job.dumps)
        return min((number for number in issued if number is not None), default=1 << 62)

    def _call_roll(self, group: str, sequence: int) -> _Roll:
        job, holders = self._job, self._job.collectives[group, sequence]
        others = [rank for rank in job.members[group] if rank not in holders and rank in job.dumps]
        absent = [rank for rank in others if (job.issued(rank, group) or 0) < sequence]
        is_passed = len(absent) < len(others) or any(each.is_done for each in holders.values())
        return _Roll(absent, is_passed and not absent)

    def _awaited(self, meeting: _Meeting) -> list[int]:
        job, inside = self._job, self._inside[meeting]
        if meeting.sequence is None:
            return [rank for rank in meeting.pair or () if rank is not None and rank not in inside]
        holders = job.collectives[meeting.group, meeting.sequence]
        awaited = [rank for rank, each in holders.items() if rank not in inside and not each.is_done]
        awaited += self._roll(meeting.group, meeting.sequence).absent
        awaited += [rank for rank in job.members[meeting.group] if rank not in job.dumps]
        if awaited or meeting.group not in job.guessed:
            return awaited
        # The rank that it lacks has never used this group, so nothing shows that it belongs to it.
        idle = [rank for rank in job.dumps if rank not in self._waits and rank not in holders]
        return job.absent or (idle if meeting.sequence == 1 and len(idle) == 1 else [])

    def _describe(self, meeting: _Meeting) -> str:
        inside = self._inside[meeting]
        rank, operation = next(iter(inside.items()))
        verb = "waits" if len(inside) == 1 else "wait"
        group = self._job.dumps[rank].title(meeting.group)
        if meeting.pair is None:
            return f"{name_ranks(inside)} {verb} in {operation.name} number {operation.sequence} of {group}"
        sender, receiver = ("an unknown rank" if each is None else f"rank {each}" for each in meeting.pair)
        return f"{name_ranks(inside)} {verb} in a transfer from {sender} to {receiver} in {group}"

    def _quote(self, meetings: Iterable[_Meeting]) -> list[Evidence]:
        firsts = (next(iter(self._inside[meeting].items())) for meeting in meetings)
        return [self._job.dumps[rank].quote(operation) for rank, operation in firsts]

    def _missing(self, ranks: list[int]) -> Finding:
        job = self._job
        seen, unseen = [rank for rank in ranks if rank in job.dumps], [rank for rank in ranks if rank not in job.dumps]
        culprits = ranks if len(unseen) <= (len(seen) or job.most_blamed) else seen
        blamed = set(culprits or ranks)
        meetings = [meeting for meeting in self._inside if not blamed.isdisjoint(self._waits[meeting])]
        meeting = max(meetings, key=lambda each: (each.pair is None, len(self._inside[each])))
        waiting = self._describe(meeting)
        if not culprits:
            summary = f"R{waiting[1:]}, and too few ranks' dumps are here to say for whom."
            return Finding(
                "timeout", (), None, summary, "Give the doctor every rank's dump.", (*self._quote([meeting]),)
            )
        lacking = [rank for rank in culprits if rank not in job.dumps]
        summary = f"R{waiting[1:]}, which {name_ranks(blamed.intersection(self._waits[meeting]))} did not reach."
        others = len(self._job.dumps.keys() & self._waits.keys()) - len(self._inside[meeting])
        summary += f" The waiting of {others:,} more also ends at {name_ranks(culprits)}." if others else ""
        summary += f" There is no readable dump of {name_ranks(lacking)}." if lacking else ""
        evidence = self._quote([meeting]) + [each for rank in culprits[:2] if (each := last_word(job, rank))]
        kind = "p2p_stall" if meeting.pair and not lacking else "missing_rank"
        return Finding(kind, tuple(culprits), None, summary, ADVICE[kind], tuple(evidence))

    def _deadlock(self, end: set[int | _Meeting]) -> Finding:
        meetings = [meeting for meeting in self._inside if meeting in end]
        kind = "p2p_stall" if any(meeting.pair for meeting in meetings) else "collective_mismatch"
        ranks = {rank: meeting for meeting in meetings for rank in self._inside[meeting] if rank in end}
        culprits = tuple(sorted(ranks)) if kind == "p2p_stall" else dissenters(ranks)[0]
        meetings.sort(key=lambda meeting: len(self._inside[meeting]))
        summary = f"Ranks wait for each other: {'; '.join(map(self._describe, meetings[:3]))}."
        return Finding(kind, culprits, None, summary, ADVICE[kind], tuple(self._quote(meetings[:3])))

    def _unfinished(self, meetings: list[_Meeting]) -> Finding:
        """Every rank is in the operation, so the fault is below the program."""
        suspects = {meeting: self._suspects(meeting) for meeting in meetings}
        meeting = max(meetings, key=lambda each: (bool(suspects[each]), len(self._inside[each])))
        summary, evidence = f"R{self._describe(meeting)[1:]}.", tuple(self._quote([meeting]))
        if culprits := tuple(sorted({rank for ranks in suspects.values() for rank in ranks})):
            summary += f" All issued it, but {name_ranks(culprits)} did not start it, or stopped before the others."
            return Finding("missing_rank", culprits, None, summary, ADVICE["missing_rank"], evidence)
        if meeting.pair:
            sizes = {each.data for each in self._inside[meeting].values()}
            summary += f" The two sides differ: {' and '.join(sorted(sizes))}." if len(sizes) > 1 else ""
            return Finding("p2p_stall", tuple(self._inside[meeting]), None, summary, ADVICE["p2p_stall"], evidence)
        summary += " No rank is known to be missing from it, and none has finished it."
        advice = "If the job was running when it was dumped, this is normal. If not, check the network and the GPUs."
        return Finding("timeout", (), None, summary, advice, evidence)

    def _suspects(self, meeting: _Meeting) -> list[int]:
        inside = self._inside[meeting]
        unstarted = [rank for rank, each in inside.items() if each.state != "started"]
        if meeting.pair is None and 0 < len(unstarted) < len(inside):
            return unstarted
        issued = {rank: self._job.dumps[rank].issued[meeting.group] for rank in inside}
        usual, count = Counter(issued.values()).most_common(1)[0]
        is_clear = meeting.pair is None and count > len(inside) / 2
        return [rank for rank, number in issued.items() if number < usual] if is_clear else []


def last_word(job: Job, rank: int) -> Evidence | None:
    if dump := job.dumps.get(rank):
        if not dump.operations:
            return Evidence(dump.file, None, "no operation is open")
        last = dump.quote(dump.operations[-1])
        return Evidence(dump.file, last.line, f"its last: {last.text}")
    return Evidence(job.damaged[rank].file, None, job.damaged[rank].damage) if rank in job.damaged else None
