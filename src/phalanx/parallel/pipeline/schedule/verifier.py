"""Proves that a pipeline's programs finish, and compute every micro-batch once.

The rule is the strictest that a transport may impose. A rank has one queue. A transfer completes only when the peer's
head is the exact opposite, and a collective only when it is the head of every rank. Completing one thing never prevents
another, so one run decides for every timing.
"""

from collections.abc import Sequence

from phalanx.parallel.pipeline.schedule.completeness import check_dataflow
from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import Instruction, Program, Reduce, Share, Transfer, Update
from phalanx.parallel.pipeline.schedule.stage_graph import StageGraph

_WAITING = (Transfer, Share, Reduce, Update)


def verify(programs: Sequence[Program], graph: StageGraph, micro_batches: int) -> None:
    """Raises `ProgramError`, unless the programs are a whole step. Without an `Update` they are an evaluation."""
    if len(programs) != graph.size:
        raise ProgramError(f"there are {len(programs)} programs for {graph.size} ranks")
    heads = _run_until_stuck(programs)
    if any(heads):
        raise ProgramError(f"the program would hang: {_chain_of_waits(heads)}")
    for rank, program in enumerate(programs):
        check_dataflow(program, rank, graph, micro_batches)


def _run_until_stuck(programs: Sequence[Program]) -> list[Instruction | None]:
    """Returns what each rank waits at when none can move, or None if it has finished."""
    queues = [iter([item for item in program if isinstance(item, _WAITING)]) for program in programs]
    heads: list[Instruction | None] = [next(queue, None) for queue in queues]
    ranks = range(len(programs))
    while True:
        moved = list(ranks)
        while moved:
            rank = moved.pop()
            mine = heads[rank]
            if not isinstance(mine, Transfer):
                continue
            if mine.peer == rank or mine.peer not in ranks:
                raise ProgramError(f'rank {rank} cannot have rank {mine.peer} as the peer of "{describe(mine)}"')
            theirs = heads[mine.peer]
            if theirs == Transfer(rank, send=mine.receive, receive=mine.send):
                heads[rank], heads[mine.peer] = next(queues[rank], None), next(queues[mine.peer], None)
                moved += rank, mine.peer
        if heads[0] is None or isinstance(heads[0], Transfer) or any(head != heads[0] for head in heads):
            return heads
        heads = [next(queue, None) for queue in queues]


def _chain_of_waits(heads: Sequence[Instruction | None]) -> str:
    """Follows the waits to a cycle or to a rank that has finished. Ranks that only wait for a cycle are left out."""
    rank = next(rank for rank, head in enumerate(heads) if head)
    chain: list[int] = []
    waits: list[str] = []
    while (head := heads[rank]) and rank not in chain:
        chain.append(rank)
        rank = head.peer if isinstance(head, Transfer) else next(at for at, other in enumerate(heads) if other != head)
        waits.append(f'waits at "{describe(head)}" for rank {rank}')
    if head is None:
        return f"rank {chain[0]} " + ", which ".join([*waits, "has finished"])
    return f"rank {rank} " + ", which ".join(waits[chain.index(rank) :])
