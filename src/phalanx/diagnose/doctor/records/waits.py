"""Adapts the ranks' records to the wait graph."""

from collections import defaultdict
from collections.abc import Mapping

from phalanx.diagnose.doctor.records.loading import JobRecords, RankRecord
from phalanx.diagnose.doctor.wait_graph import OpId, Participants, WaitGraph
from phalanx.record.decoding import Operation


def op_id(rank: int, operation: Operation) -> OpId:
    """Returns the identity that an operation of `rank` has on all ranks."""
    return OpId(operation.group, operation.sequence, operation.pair(rank))


def blocking_operations(rank: RankRecord) -> list[Operation]:
    """Returns the operation that a rank waits in, after the earlier ones that it may be queued behind."""
    unfinished = list(rank.unfinished.values())
    blocked = [index for index, (_, last) in enumerate(unfinished) if last in ("wait", "failed")]
    if queued := [operation for operation, last in unfinished if last == "queued"][:1]:  # the device runs in order
        return [*(unfinished[index][0] for index in blocked), *queued]
    return [operation for operation, _ in unfinished[: blocked[-1] + 1]] if blocked else []


def wait_graph(job: JobRecords, waiting: Mapping[int, list[Operation]]) -> WaitGraph:
    """Builds the graph of the `waiting` ranks. A rank has reached an operation once it has issued it."""
    last_issued: dict[tuple[str, object], dict[int, int]] = defaultdict(dict)  # by group and pair, then by rank
    pending: dict[OpId, list[int]] = defaultdict(list)
    for number, rank in job.ranks.items():
        for operation in rank.operations:
            last_issued[operation.group, operation.pair(number)][number] = operation.sequence
        for operation, _ in rank.unfinished.values():
            pending[op_id(number, operation)].append(number)
    operations = {op_id(number, each): each for number, its in waiting.items() for each in its}

    def participants(op: OpId) -> Participants:
        operation, issued = operations[op], last_issued[op.group, op.pair]
        members = [rank or 0 for rank in op.pair] if op.pair else operation.members[: job.size]
        return Participants([rank for rank in members if issued.get(rank, 0) < operation.sequence], pending[op])

    return WaitGraph({number: [op_id(number, each) for each in its] for number, its in waiting.items()}, participants)
