"""Where each schedule puts the stages, and in what order a rank runs their forwards and backwards.

An order is written as turns: a turn names a stage and a direction, and takes the next micro-batch there. Turns past the
last micro-batch are dropped. That removes whole micro-batches from a longer step, so it cannot add a wait.
"""

from collections import Counter
from collections.abc import Sequence

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.instructions import Backward, Forward
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv")
_SPLITTING = ("zero_bubble", "zbv")

Order = list[Forward | Backward]
_Turn = tuple[type[Forward] | type[Backward], int]


def place_stages(schedule: str, size: int, stages: int) -> tuple[int, ...] | None:
    """The rank of each stage, or None if the schedule cannot run that many stages on `size` ranks."""
    if schedule not in SCHEDULES:
        raise ProgramError(f"there is no schedule {schedule!r}; the schedules are {', '.join(SCHEDULES)}")
    if min(size, stages) < 1:
        return None
    ranks = tuple(range(size))
    if schedule == "zbv":
        ranks += ranks[::-1]
    elif schedule == "interleaved":
        ranks *= stages // size
    return ranks if len(ranks) == stages else None


def training_order(schedule: str, flow: StageGraph, rank: int, micro_batches: int, costs: Costs) -> Order:
    stages = flow.stages_of(rank)
    if schedule == "zbv":
        turns = _v_turns(flow.size, stages, micro_batches)
    elif schedule == "interleaved":
        turns = _interleaved_turns(flow.size, stages, micro_batches)
    else:
        ahead = micro_batches if schedule == "gpipe" else flow.size - 1 - rank
        turns = _alternate([rank] * micro_batches, [rank] * micro_batches, ahead)

    split = {stage: schedule in _SPLITTING and costs.weights[stage] > 0 for stage in stages}
    taken: Counter[_Turn] = Counter()
    order: Order = []
    for turn in turns:
        kind, stage = turn
        index = taken[turn]
        if index < micro_batches:
            taken[turn] = index + 1
            order.append(Forward(index, stage) if kind is Forward else Backward(index, stage, split[stage]))
    return order


def evaluation_orders(flow: StageGraph, micro_batches: int) -> list[Order]:
    """Each micro-batch in turn takes the earliest free ticks, which packs any placement of the stages."""
    ticks: list[dict[int, Forward]] = [{} for _ in range(flow.size)]
    last_taken = [0] * flow.stages
    for index in range(micro_batches):
        tick = 0
        for stage, rank in enumerate(flow.ranks):
            tick = max(tick, last_taken[stage]) + 1
            while tick in ticks[rank]:
                tick += 1
            ticks[rank][tick] = Forward(index, stage)
            last_taken[stage] = tick
    return [[taken[tick] for tick in sorted(taken)] for taken in ticks]


def _alternate(forwards: Sequence[int], backwards: Sequence[int], ahead: int) -> list[_Turn]:
    """`ahead` forwards, then one of each, then the backwards that are left."""
    turns: list[_Turn] = [(Forward, stage) for stage in forwards[:ahead]]
    for index, stage in enumerate(backwards, start=ahead):
        if index < len(forwards):
            turns.append((Forward, forwards[index]))
        turns.append((Backward, stage))
    return turns


def _interleaved_turns(size: int, stages: Sequence[int], micro_batches: int) -> list[_Turn]:
    """Narayanan et al. (Megatron-LM): micro-batches go round the ranks in groups of `size`."""
    groups = -(-micro_batches // size)
    group = [stage for stage in stages for _ in range(size)]
    ahead = 2 * (size - 1 - stages[0]) + (len(stages) - 1) * size
    return _alternate(group * groups, group[::-1] * groups, ahead)


def _v_turns(size: int, stages: Sequence[int], micro_batches: int) -> list[_Turn]:
    """Qi et al., ZB-V: every rank starts `2 * size` activations, and then frees one for each that it adds."""
    down, up = stages
    below = size - 1 - down
    turns: list[_Turn] = []
    turns += [(Forward, down)] * (2 * below + 1)  # until the first micro-batch is back from the tip of the V
    turns += [(Forward, up), (Forward, down)] * down  # until its gradient is back from the loss
    turns += [(Forward, up), (Backward, up)] * (below + 1)  # until that gradient is back from the tip
    turns += [(Forward, down), (Backward, down), (Forward, up), (Backward, up)] * micro_batches
    return turns
