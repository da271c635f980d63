"""Finds ranks that issued different operations, and which of them left the common path."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.records.loading import JobRecords, RankRecord
from phalanx.errors import name_ranks
from phalanx.record.decoding import Operation
from phalanx.record.recorder import ANY_CALL, COMPARING
from phalanx.record.ring import cut_alike

_ADVICE = (
    "All ranks must make the same engine calls in the same order, and the ranks of a tensor or context group must run "
    "the same layers. Look for a branch on the rank or on the data, and for an exception that one rank catches."
)


def first_mismatch(job: JobRecords) -> tuple[float, Finding] | None:
    """Returns the time and the finding of the first operation that differs between its ranks."""
    issued: dict[Hashable, dict[int, Operation]] = defaultdict(dict)
    for number, rank in job.ranks.items():
        for operation in rank.operations:
            if operation.what != ANY_CALL:
                issued[operation.group, operation.sequence, operation.pair(number)][number] = operation
    odd = [each for each in issued.values() if _differ(each)]
    if not odd:
        return _uneven(job)
    first = min(odd, key=_last_issued_at)
    return _last_issued_at(first), disagreement(job, first, _signatures(first))


def _last_issued_at(operations: Mapping[int, Operation]) -> float:
    return max(operation.time for operation in operations.values())


def _uneven(job: JobRecords) -> tuple[float, Finding] | None:
    """Finds ranks that had issued more operations than others when they compared, so that no two differing ones met."""
    lasts, sync_points = {}, {}
    for number, rank in job.ranks.items():
        of_group = [operation for operation in rank.operations if operation.group == rank.ending.get("uneven")]
        before = [earlier for earlier, later in pairwise(rank.operations) if later.what == COMPARING != earlier.what]
        if of_group and before and rank.failure:
            lasts[number], sync_points[number] = of_group[-1], before[-1]
    sides = {number: operation.sequence for number, operation in lasts.items()}
    if len(set(sides.values())) < 2:
        return None
    finding = disagreement(job, lasts, sides, sync_points)
    return min(each.time for each in sync_points.values()), replace(finding, summary=f"last of all, {finding.summary}")


def disagreement(
    job: JobRecords,
    operations: Mapping[int, Operation],
    sides: Mapping[int, Hashable],
    until: Mapping[int, Operation] | None = None,
) -> Finding:
    """Blames the ranks that had deviated from their previous call by `until`, or else the smallest side."""
    until = until or operations
    ranks_by_side: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(operations):
        ranks_by_side[sides[rank]].append(rank)
    by_size = sorted(ranks_by_side.values(), key=len)
    deviations = {rank: deviation for rank in operations if (deviation := _deviation(job.ranks[rank], until[rank]))}
    culprits: Collection[int] = deviations
    if not 0 < len(deviations) < len(operations):
        deviations, culprits = {}, [rank for side in by_size if len(side) == len(by_size[0]) for rank in side]
    by_size.sort(key=lambda side: side[0] not in culprits)
    summary = ", while ".join(f"{name_ranks(side)} issued {operations[side[0]]}" for side in by_size[:3])
    evidence = [job.ranks[side[0]].cite(operations[side[0]].number, operations[side[0]]) for side in by_size[:3]]
    for rank, (usual, instead) in list(deviations.items())[:1]:
        summary += f"; rank {rank} left out {usual.what}, which it issued at that point the time before"
        evidence.append(job.ranks[rank].cite(instead.number, f"{instead.what} in place of {usual.what}"))
    step = (deviations[min(deviations)][1] if deviations else operations[min(culprits)]).step or None
    return Finding("collective_mismatch", tuple(sorted(culprits)), step, summary, _ADVICE, tuple(evidence))


def _differ(operations: Mapping[int, Operation]) -> bool:
    first, *others = map(attrgetter("kind", "peer", "shape", "dtype", "what"), operations.values())
    return others.count(first) < len(others) and len(set(_signatures(operations).values())) > 1


def _signatures(operations: Mapping[int, Operation]) -> dict[int, Hashable]:
    texts = cut_alike({operation.what for operation in operations.values()})
    return {
        rank: (op.elements, op.dtype, None if op.is_transfer else (op.kind, op.peer, texts[op.what]))
        for rank, op in operations.items()
    }


def _deviation(rank: RankRecord, until: Operation) -> tuple[Operation, Operation] | None:
    """Returns an operation that the rank's engine call issued last time but not now, and the one in its place."""
    calls = [(number, name) for number, name in rank.calls if number < until.number]
    bounds = [*(number for number, _ in calls), until.number + 1]

    def ops_of_previous_and_this_call(index: int) -> tuple[list[Operation], list[Operation]]:
        same = [earlier for earlier in range(index + 1) if calls[earlier][1] == calls[index][1]][-2:]
        runs = [[op for op in rank.operations if bounds[each] < op.number < bounds[each + 1]] for each in same]
        return (runs[0], runs[1]) if runs[1:] else ([], [])

    before, now = ops_of_previous_and_this_call(len(calls) - 2)
    if 0 < len(now) < len(before) and all(map(_is_alike, before, now)):  # it left the last call too soon
        return before[len(now)], until._replace(step=now[-1].step)
    pairs = zip(*ops_of_previous_and_this_call(len(calls) - 1), strict=False)
    return next((pair for pair in pairs if not _is_alike(*pair)), None)


def _is_alike(one: Operation, other: Operation) -> bool:
    texts = cut_alike({one.what, other.what})
    return (one.group, one.kind, texts[one.what]) == (other.group, other.kind, texts[other.what])
