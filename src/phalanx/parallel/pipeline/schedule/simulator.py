"""Estimates the time and memory of programs from their costs.

A send does not block, a receive waits for its send and the latency, and a collective waits for every rank.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Forward,
    Instruction,
    Message,
    Program,
    Transfer,
    Update,
    WeightBackward,
)
from phalanx.parallel.pipeline.schedule.stage_graph import Costs


@dataclass(frozen=True)
class Simulation:
    time: float
    peak_live: tuple[int, ...]  # by rank: the most (micro-batch, stage) activations alive at once


def simulate(programs: Sequence[Program], costs: Costs) -> Simulation:
    queues = [deque(program) for program in programs]
    clocks = [0.0] * len(programs)
    arrivals: dict[Message, float] = {}
    receivers: dict[Message, int] = {}  # ranks that wait for a message not yet sent
    ready = list(range(len(programs)))
    while ready:
        rank = ready.pop()
        queue = queues[rank]
        while queue:
            head = queue[0]
            if isinstance(head, Transfer):
                # A rank that had to wait for the other half of a batch comes here twice.
                if head.send and head.send not in arrivals:
                    arrivals[head.send] = clocks[rank] + costs.transfer
                    if head.send in receivers:
                        ready.append(receivers.pop(head.send))
                if head.receive:
                    if (arrival := arrivals.get(head.receive)) is None:
                        receivers[head.receive] = rank
                        break
                    clocks[rank] = max(clocks[rank], arrival)
            elif isinstance(head, (Forward, Backward, WeightBackward)):
                clocks[rank] += _cost(head, rank, costs)
            else:
                break
            queue.popleft()
        if not ready and not receivers and all(queue and queue[0] == queues[0][0] for queue in queues):
            spent = [_cost(queue.popleft(), rank, costs) for rank, queue in enumerate(queues)]
            start = max(clocks)
            clocks = [start + cost for cost in spent]
            ready = list(range(len(programs)))

    for rank, queue in enumerate(queues):
        if queue:
            raise ProgramError(f'the program would hang: rank {rank} never gets past "{describe(queue[0])}"')
    return Simulation(max(clocks), tuple(_peak_live(program, len(costs.forward)) for program in programs))


def _cost(instruction: Instruction, rank: int, costs: Costs) -> float:
    if isinstance(instruction, Forward):
        return costs.forward[instruction.stage]
    if isinstance(instruction, Backward):
        return costs.backward[instruction.stage] + (0.0 if instruction.split else costs.weights[instruction.stage])
    if isinstance(instruction, WeightBackward):
        return costs.weights[instruction.stage]
    # `finish` is charged to the update, so that an evaluation does not pay it.
    return costs.finish[rank] if isinstance(instruction, Update) and costs.finish else 0.0


def peak_activations(program: Program, sizes: Sequence[int]) -> int:
    """Returns a training program's peak activation memory, if a micro-batch saves `sizes[stage]` in each stage."""
    held = peak = 0
    for instruction in program:
        if isinstance(instruction, Forward):
            held += sizes[instruction.stage]
            peak = max(peak, held)
        elif isinstance(instruction, WeightBackward) or (isinstance(instruction, Backward) and not instruction.split):
            held -= sizes[instruction.stage]
    return peak


def _peak_live(program: Program, stages: int) -> int:
    peak = peak_activations(program, [1] * stages)
    # An evaluation keeps nothing for a backward.
    return peak if program[-1:] == (Update(),) else min(peak, 1)
