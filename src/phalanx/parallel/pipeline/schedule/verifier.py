"""Proves that a pipeline's programs finish, and compute every micro-batch once.

The rule is the strictest that a transport may impose. A rank has one queue. A transfer completes only when the peer's
head is the exact opposite, and a collective only when it is the head of all its ranks. Completing one thing never
prevents another, so one run decides for every timing.

The all-to-alls of expert and context parallelism tie several pipelines together, so those are run together. Their ranks
are numbered one pipeline after another.
"""

from collections.abc import Sequence
from itertools import pairwise

from phalanx.parallel.pipeline.schedule.completeness import check_dataflow
from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import (
    Compute,
    Instruction,
    Meet,
    Program,
    Reduce,
    Share,
    Transfer,
    Update,
)
from phalanx.parallel.pipeline.schedule.stage_graph import StageGraph

_WAITING = (Transfer, Meet, Share, Reduce, Update)
_Heads = Sequence[Instruction | None]


def verify(programs: Sequence[Program], graph: StageGraph, micro_batches: int) -> None:
    """Raises `ProgramError`, unless the programs are a whole step. Without an `Update` they are an evaluation."""
    verify_group([programs], graph, [micro_batches])


def verify_group(pipelines: Sequence[Sequence[Program]], graph: StageGraph, micro_batches: Sequence[int]) -> None:
    """Like `verify`, for the pipelines of an expert or context group, each with its own number of micro-batches."""
    for programs in pipelines:
        if len(programs) != graph.size:
            raise ProgramError(f"there are {len(programs)} programs for {graph.size} ranks")
    everyone = [program for programs in pipelines for program in programs]
    heads = _run_until_stuck(everyone, graph.size)
    if any(heads):
        raise ProgramError(f"the program would hang: {_chain_of_waits(heads, graph.size)}")
    for rank, program in enumerate(everyone):
        if len(pipelines) > 1:
            _require_meetings(program, rank)
        work = tuple(item for item in program if not isinstance(item, Meet))
        check_dataflow(work, rank % graph.size, graph, micro_batches[rank // graph.size])


def _require_meetings(program: Program, rank: int) -> None:
    """Any computation may hold all-to-alls, so the proof must have seen it wait."""
    for item, following in pairwise(program):
        if isinstance(item, Compute) and following != Meet(item):
            raise ProgramError(f'rank {rank} does not meet its group at "{describe(item)}"')


def _run_until_stuck(programs: Sequence[Program], size: int) -> _Heads:
    """Returns what each rank waits at when none can move, or None if it has finished."""
    queues = [iter([item for item in program if isinstance(item, _WAITING)]) for program in programs]
    heads: list[Instruction | None] = [next(queue, None) for queue in queues]
    moved = list(range(len(programs)))
    while moved:
        rank = moved.pop()
        if heads[rank] is not None and _awaited(heads, rank, size) is None:
            for member in _members(heads, rank, size):
                heads[member] = next(queues[member], None)
                moved.append(member)
    return heads


def _members(heads: _Heads, rank: int, size: int) -> Sequence[int]:
    """Returns the ranks of the operation at which a rank waits."""
    head, place = heads[rank], rank % size
    if not isinstance(head, Transfer):
        return range(place, len(heads), size) if isinstance(head, Meet) else range(len(heads))
    if head.peer == place or not 0 <= head.peer < size:
        raise ProgramError(f'rank {place} cannot have rank {head.peer} as the peer of "{describe(head)}"')
    return rank, rank - place + head.peer


def _awaited(heads: _Heads, rank: int, size: int) -> int | None:
    """Returns a rank that keeps this one's operation from completing."""
    head, members = heads[rank], _members(heads, rank, size)
    if isinstance(head, Transfer):
        return None if heads[members[1]] == Transfer(rank % size, send=head.receive, receive=head.send) else members[1]
    return next((member for member in members if heads[member] != head), None)


def _chain_of_waits(heads: _Heads, size: int) -> str:
    """Follows the waits to a cycle or to a rank that has finished. Ranks that only wait for a cycle are left out."""
    rank = next(rank for rank, head in enumerate(heads) if head)
    chain: list[int] = []
    waits: list[str] = []
    while (head := heads[rank]) and rank not in chain:
        chain.append(rank)
        awaited = _awaited(heads, rank, size)
        assert awaited is not None
        rank = awaited
        waits.append(f'waits at "{describe(head)}" for rank {rank}')
    if head is None:
        return f"rank {chain[0]} " + ", which ".join([*waits, "has finished"])
    return f"rank {rank} " + ", which ".join(waits[chain.index(rank) :])
