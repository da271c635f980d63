"""Adapts Flight Recorder dumps to the wait graph.

A rank is blocked in its head: the first operation that is really unfinished. The CPU issues many more behind it, so a
rank has reached an operation only once that is its head.
"""

from functools import cache
from typing import NamedTuple

from phalanx.diagnose.doctor.dumps.job import JobDumps
from phalanx.diagnose.doctor.dumps.schema import DumpEntry
from phalanx.diagnose.doctor.wait_graph import OpId, Participants, WaitGraph


class _CollectiveState(NamedTuple):
    not_issued: list[int]  # the ranks whose dumps show that they have not issued it
    is_finished: bool  # all have issued it, and one has finished it


class DumpWaits:
    """Holds the wait graph of a job's dumps, and the entry of each rank that is blocked in an operation."""

    def __init__(self, job: JobDumps) -> None:
        self._job = job
        self._state, self._issued_by_all = cache(self._find_state), cache(self._find_issued_by_all)
        self.entries: dict[OpId, dict[int, DumpEntry]] = {}
        self.blocked: dict[int, list[OpId]] = {}
        for rank in sorted(job.dumps):
            for entry in self._head(rank):
                op = self._op_id(rank, entry)
                self.entries.setdefault(op, {}).setdefault(rank, entry)
                self.blocked.setdefault(rank, []).append(op)
        self.graph = WaitGraph(self.blocked, lambda op: Participants(self._absent(op)))

    def _op_id(self, rank: int, entry: DumpEntry) -> OpId:
        if not entry.is_transfer:
            return OpId(entry.group, entry.sequence)
        peer = self._job.peer(rank, entry)
        return OpId(entry.group, pair=(rank, peer) if entry.name == "send" else (peer, rank))

    def _head(self, rank: int) -> list[DumpEntry]:
        """Returns the collective, or the batch of transfers, in which a rank is blocked.

        A rank whose watchdog has stopped shows operations as unfinished that others have finished with it.
        """
        dump = self._job.dumps[rank]
        first = None
        for index, each in enumerate(dump.operations):
            if each.is_done:  # one that failed is retired too, and one that completed shows only a later dump
                may_have_failed = each.group in dump.gloo or each.state != "completed"
                is_comparable = each.group not in self._job.mixed
                if may_have_failed and is_comparable and each.sequence > self._issued_by_all(each.group):
                    return [each]
            elif each.is_transfer or not self._state(each.group, each.sequence).is_finished:
                first = index if first is None else first
                if not each.is_transfer and first == index and self._state(each.group, each.sequence).not_issued:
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

    def _find_issued_by_all(self, group: str) -> int:
        """Returns the number of the last collective that every rank of the group issued."""
        issued = (self._job.issued(rank, group) for rank in self._job.members[group] if rank in self._job.dumps)
        return min((number for number in issued if number is not None), default=1 << 62)

    def _find_state(self, group: str, sequence: int) -> _CollectiveState:
        job, holders = self._job, self._job.collectives[group, sequence]
        others = [rank for rank in job.members[group] if rank not in holders and rank in job.dumps]
        not_issued = [rank for rank in others if (job.issued(rank, group) or 0) < sequence]
        is_passed = len(not_issued) < len(others) or any(each.is_done for each in holders.values())
        return _CollectiveState(not_issued, is_passed and not not_issued)

    def _absent(self, op: OpId) -> list[int]:
        job, inside = self._job, self.entries[op]
        if op.sequence is None:
            return [rank for rank in op.pair or () if rank is not None and rank not in inside]
        holders = job.collectives[op.group, op.sequence]
        absent = [rank for rank, each in holders.items() if rank not in inside and not each.is_done]
        absent += self._state(op.group, op.sequence).not_issued
        absent += [rank for rank in job.members[op.group] if rank not in job.dumps]
        if absent or op.group not in job.guessed:
            return absent
        # The rank that it lacks has never used this group, so nothing shows that it belongs to it.
        idle = [rank for rank in job.dumps if rank not in self.blocked and rank not in holders]
        return job.absent or (idle if op.sequence == 1 and len(idle) == 1 else [])
