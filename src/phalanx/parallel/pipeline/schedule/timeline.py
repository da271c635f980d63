"""Times the ranks' orders by the estimated costs, and finds a place for each `WeightBackward`.

A micro-batch takes one path: forward through the stages, then back. A skip connection between stages adds no wait,
since its message is produced before the one that goes through the stages between.
"""

import heapq
from collections import deque
from collections.abc import Sequence

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import Forward, WeightBackward
from phalanx.parallel.pipeline.schedule.interpreter import Compute
from phalanx.parallel.pipeline.schedule.orders import RankOrder
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph

Timeline = list[tuple[Compute, float]]  # a rank's work, each with the time at which it ends

# Work of no cost must still end after its inputs, or the order of transfers could contradict the dataflow.
_LEAST_COST = 2.0**-20
# A `WeightBackward` that overruns a wait delays the next rank by the excess, so short waits are left empty.
_LEAST_WAIT = 0.5


def time_orders(orders: Sequence[RankOrder], graph: StageGraph, micro_batches: int, costs: Costs) -> list[Timeline]:
    """Returns each rank's work with its end times.

    A `WeightBackward` goes where its rank would idle, or before a `Forward` that would exceed 1F1B's memory.
    """
    least = _LEAST_COST * (max(*costs.forward, *costs.backward, *costs.weights, costs.transfer) or 1.0)
    path = graph.ranks + graph.ranks[::-1]
    latency = [costs.transfer if hop and path[hop - 1] != rank else 0.0 for hop, rank in enumerate(path)]
    # By micro-batch, then hop: when its input is produced, known from the moment that the producer starts.
    produced: list[list[float | None]] = [[0.0] + [None] * len(path) for _ in range(micro_batches)]
    memory_left = [graph.size * graph.ranks.count(rank) for rank in range(graph.size)]
    pending = [deque(order) for order in orders]
    deferred: list[deque[WeightBackward]] = [deque() for _ in orders]
    timelines: list[Timeline] = [[] for _ in orders]
    blocked: dict[tuple[int, int], tuple[float, int]] = {}
    free = [(0.0, rank) for rank in range(graph.size)]

    while free:
        now, rank = heapq.heappop(free)
        start = None
        if pending[rank]:
            work = pending[rank][0]
            hop = work.stage if isinstance(work, Forward) else len(path) - 1 - work.stage
            if (since := produced[work.micro_batch][hop]) is not None:
                start = max(now, since + latency[hop])

        if deferred[rank]:
            cost = costs.weights[deferred[rank][0].stage]
            would_idle = start is None or start - now > _LEAST_WAIT * cost
            if would_idle or (isinstance(work, Forward) and memory_left[rank] <= 0):
                timelines[rank].append((deferred[rank].popleft(), now + cost))
                memory_left[rank] += 1
                heapq.heappush(free, (now + cost, rank))
                continue
        if start is None:
            if pending[rank]:
                blocked[work.micro_batch, hop] = now, rank
            continue

        if isinstance(work, Forward):
            cost = costs.forward[work.stage]
            memory_left[rank] -= 1
        elif work.split:
            cost = costs.backward[work.stage]
            deferred[rank].append(WeightBackward(work.micro_batch, work.stage))
        else:
            cost = costs.backward[work.stage] + costs.weights[work.stage]
            memory_left[rank] += 1
        end = produced[work.micro_batch][hop + 1] = start + max(cost, least)
        timelines[rank].append((pending[rank].popleft(), end))
        heapq.heappush(free, (end, rank))
        if waiter := blocked.pop((work.micro_batch, hop + 1), None):
            heapq.heappush(free, waiter)
    for rank, left in enumerate(pending):
        if left:
            raise ProgramError(f"the order deadlocks: rank {rank} waits for ever at the {describe(left[0])}")
    return timelines
