"""Times the ranks' orders by the estimated costs, and finds a place for each `WeightBackward`.

A micro-batch takes one path: forward through the stages, then back. Skips add no wait to it, since a message that skips
is produced before the one that goes through the stages between.
"""

import heapq
from collections import deque
from collections.abc import Sequence

from phalanx.parallel.pipeline.schedule.instructions import Backward, Forward, WeightBackward
from phalanx.parallel.pipeline.schedule.orders import Order
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph

Work = Forward | Backward | WeightBackward
Timeline = list[tuple[Work, float]]  # a rank's work, each with the time at which it ends

# Free work must still end after its inputs, or the order of transfers could contradict the dataflow.
_LEAST_COST = 2.0**-20
# A `WeightBackward` that overruns a wait delays the next rank by the excess, so short waits are left empty.
_LEAST_WAIT = 0.5


def time_orders(orders: Sequence[Order], flow: StageGraph, micro_batches: int, costs: Costs) -> list[Timeline]:
    """A `WeightBackward` goes where its rank would idle, or before a `Forward` that would exceed 1F1B's memory."""
    least = _LEAST_COST * (max(*costs.forward, *costs.backward, *costs.weights, costs.transfer) or 1.0)
    path = flow.ranks + flow.ranks[::-1]
    latency = [costs.transfer if hop and path[hop - 1] != rank else 0.0 for hop, rank in enumerate(path)]
    # By micro-batch, then hop: when its input is produced, known from the moment that the producer starts.
    produced: list[list[float | None]] = [[0.0] + [None] * len(path) for _ in range(micro_batches)]
    room = [flow.size * flow.ranks.count(rank) for rank in range(flow.size)]
    ahead = [deque(order) for order in orders]
    owed: list[deque[WeightBackward]] = [deque() for _ in orders]
    timelines: list[Timeline] = [[] for _ in orders]
    asleep: dict[tuple[int, int], tuple[float, int]] = {}
    free = [(0.0, rank) for rank in range(flow.size)]

    while free:
        now, rank = heapq.heappop(free)
        start = None
        if ahead[rank]:
            work = ahead[rank][0]
            hop = work.stage if isinstance(work, Forward) else len(path) - 1 - work.stage
            if (since := produced[work.micro_batch][hop]) is not None:
                start = max(now, since + latency[hop])

        if owed[rank]:
            cost = costs.weights[owed[rank][0].stage]
            if start is None or start - now > _LEAST_WAIT * cost or (isinstance(work, Forward) and room[rank] <= 0):
                timelines[rank].append((owed[rank].popleft(), now + cost))
                room[rank] += 1
                heapq.heappush(free, (now + cost, rank))
                continue
        if start is None:
            if ahead[rank]:
                asleep[work.micro_batch, hop] = now, rank
            continue

        if isinstance(work, Forward):
            cost = costs.forward[work.stage]
            room[rank] -= 1
        elif work.split:
            cost = costs.backward[work.stage]
            owed[rank].append(WeightBackward(work.micro_batch, work.stage))
        else:
            cost = costs.backward[work.stage] + costs.weights[work.stage]
            room[rank] += 1
        end = produced[work.micro_batch][hop + 1] = start + max(cost, least)
        timelines[rank].append((ahead[rank].popleft(), end))
        heapq.heappush(free, (end, rank))
        if sleeper := asleep.pop((work.micro_batch, hop + 1), None):
            heapq.heappush(free, sleeper)
    return timelines
