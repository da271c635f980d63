"""Ranks that issued different things, and which of them left the common path."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.records.loading import Job, Rank
from phalanx.errors import name_ranks
from phalanx.record.decoding import Operation
from phalanx.record.recorder import ANY_CALL, COMPARING
from phalanx.record.ring import cut_alike

_ADVICE = (
    "All ranks must make the same engine calls in the same order, and the ranks of a tensor group must run the same "
    "layers. Look for a branch on the rank or on the data, and for an exception that one rank catches."
)


def place_in_line(rank: int, operation: Operation) -> tuple[Any, ...]:
    """Equal for the operations of different ranks that meet, but for their sequence number."""
    if not operation.is_transfer:
        return (operation.group,)
    ends = (rank, operation.peer) if operation.kind == "send" else (operation.peer, rank)
    return (operation.group, *ends)


def first_mismatch(job: Job) -> tuple[float, Finding] | None:
    issued: dict[Hashable, dict[int, Operation]] = defaultdict(dict)
    for number, rank in job.ranks.items():
        for operation in rank.operations:
            if operation.what != ANY_CALL:
                issued[place_in_line(number, operation), operation.sequence][number] = operation
    odd = [each for each in issued.values() if _differ(each)]
    if not odd:
        return _uneven(job)
    when, first = min(((max(op.time for op in each.values()), each) for each in odd), key=lambda pair: pair[0])
    return when, disagreement(job, first, _signatures(first))


def _uneven(job: Job) -> tuple[float, Finding] | None:
    """Some ranks had issued more than others when they compared, so no two operations met that differ."""
    lasts, meetings = {}, {}
    for number, rank in job.ranks.items():
        of_group = [operation for operation in rank.operations if operation.group == rank.ending.get("uneven")]
        before = [earlier for earlier, later in pairwise(rank.operations) if later.what == COMPARING != earlier.what]
        if of_group and before and rank.failure:
            lasts[number], meetings[number] = of_group[-1], before[-1]
    sides = {number: operation.sequence for number, operation in lasts.items()}
    if len(set(sides.values())) < 2:
        return None
    finding = disagreement(job, lasts, sides, meetings)
    return min(each.time for each in meetings.values()), replace(finding, summary=f"last of all, {finding.summary}")


def disagreement(
    job: Job,
    operations: Mapping[int, Operation],
    sides: Mapping[int, Hashable],
    until: Mapping[int, Operation] | None = None,
) -> Finding:
    """The culprits are those that broke their own habit by then, or else the smallest side."""
    until = until or operations
    camps: dict[Hashable, list[int]] = defaultdict(list)
    for rank in sorted(operations):
        camps[sides[rank]].append(rank)
    by_size = sorted(camps.values(), key=len)
    strays = {rank: stray for rank in operations if (stray := _departure(job.ranks[rank], until[rank]))}
    culprits: Collection[int] = strays
    if not 0 < len(strays) < len(operations):
        strays, culprits = {}, [rank for camp in by_size if len(camp) == len(by_size[0]) for rank in camp]
    by_size.sort(key=lambda camp: camp[0] not in culprits)
    summary = ", while ".join(f"{name_ranks(camp)} issued {operations[camp[0]]}" for camp in by_size[:3])
    evidence = [job.ranks[camp[0]].cite(operations[camp[0]].number, operations[camp[0]]) for camp in by_size[:3]]
    for rank, (usual, instead) in list(strays.items())[:1]:
        summary += f"; rank {rank} left out {usual.what}, which it issued at that point the time before"
        evidence.append(job.ranks[rank].cite(instead.number, f"{instead.what} in place of {usual.what}"))
    step = (strays[min(strays)][1] if strays else operations[min(culprits)]).step or None
    return Finding("collective_mismatch", tuple(sorted(culprits)), step, summary, _ADVICE, tuple(evidence))


def _differ(operations: Mapping[int, Operation]) -> bool:
    first, *others = map(attrgetter("kind", "peer", "shape", "dtype", "what"), operations.values())
    return others.count(first) < len(others) and len(set(_signatures(operations).values())) > 1


def _signatures(operations: Mapping[int, Operation]) -> dict[int, Hashable]:
    texts = cut_alike({operation.what for operation in operations.values()})
    return {
        rank: (math.prod(op.shape), op.dtype, None if op.is_transfer else (op.kind, op.peer, texts[op.what]))
        for rank, op in operations.items()
    }


def _departure(rank: Rank, until: Operation) -> tuple[Operation, Operation] | None:
    """An operation that its engine call issued the time before and not this time, and the one that took its place."""
    calls = [(number, name) for number, name in rank.calls if number < until.number]
    bounds = [*(number for number, _ in calls), until.number + 1]

    def with_its_forerunner(index: int) -> tuple[list[Operation], list[Operation]]:
        same = [earlier for earlier in range(index + 1) if calls[earlier][1] == calls[index][1]][-2:]
        runs = [[op for op in rank.operations if bounds[each] < op.number < bounds[each + 1]] for each in same]
        return (runs[0], runs[1]) if runs[1:] else ([], [])

    before, now = with_its_forerunner(len(calls) - 2)
    if 0 < len(now) < len(before) and all(map(_is_alike, before, now)):  # it left the last call too soon
        return before[len(now)], until._replace(step=now[-1].step)
    pairs = zip(*with_its_forerunner(len(calls) - 1), strict=False)
    return next((pair for pair in pairs if not _is_alike(*pair)), None)


def _is_alike(one: Operation, other: Operation) -> bool:
    texts = cut_alike({one.what, other.what})
    return (one.group, one.kind, texts[one.what]) == (other.group, other.kind, texts[other.what])
