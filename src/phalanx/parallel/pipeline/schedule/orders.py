"""The table of schedules: where each puts the stages, and in what order a rank runs their forwards and backwards.

A schedule's order is a list of actions. An action names a direction and a stage, and applies to the next micro-batch
there. Actions past the last micro-batch are dropped, which removes whole micro-batches from a longer step and so cannot
add a wait.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.instructions import Backward, Forward
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph

Action = tuple[type[Forward] | type[Backward], int]  # a direction and a stage
RankOrder = list[Forward | Backward]


def _looped_placement(size: int, stages_per_rank: int) -> tuple[int, ...]:
    return tuple(range(size)) * stages_per_rank


def _v_placement(size: int, stages_per_rank: int) -> tuple[int, ...]:
    return tuple(rank if loop % 2 == 0 else size - 1 - rank for loop in range(stages_per_rank) for rank in range(size))


def _alternate(forwards: Sequence[int], backwards: Sequence[int], warmup: int) -> list[Action]:
    """Returns `warmup` forwards, then a forward and a backward in turn, then the backwards that are left."""
    actions: list[Action] = [(Forward, stage) for stage in forwards[:warmup]]
    for index, stage in enumerate(backwards, start=warmup):
        if index < len(forwards):
            actions.append((Forward, forwards[index]))
        actions.append((Backward, stage))
    return actions


def _gpipe_order(size: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Runs all forwards, and then all backwards."""
    each = [stages[0]] * micro_batches
    return _alternate(each, each, warmup=micro_batches)


def _1f1b_order(size: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Fills the later stages, and then alternates one forward and one backward."""
    each = [stages[0]] * micro_batches
    return _alternate(each, each, warmup=size - 1 - stages[0])


def _interleaved_order(size: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Sends micro-batches round the ranks in groups of `size` (Narayanan et al., Megatron-LM)."""
    groups = -(-micro_batches // size)
    group = [stage for stage in stages for _ in range(size)]
    warmup = 2 * (size - 1 - stages[0]) + (len(stages) - 1) * size
    return _alternate(group * groups, group[::-1] * groups, warmup)


def _zbv_order(size: int, stages: Sequence[int], micro_batches: int) -> list[Action]:
    """Starts `2 * size` activations on every rank, and then frees one for each that it adds (Qi et al., ZB-V)."""
    down, up = stages
    below = size - 1 - down
    actions: list[Action] = []
    actions += [(Forward, down)] * (2 * below + 1)  # until the first micro-batch is back from the tip of the V
    actions += [(Forward, up), (Forward, down)] * down  # until its gradient is back from the loss
    actions += [(Forward, up), (Backward, up)] * (below + 1)  # until that gradient is back from the tip
    actions += [(Forward, down), (Backward, down), (Forward, up), (Backward, up)] * micro_batches
    return actions


@dataclass(frozen=True)
class PipelineSchedule:
    """Defines a schedule. Its transfers, its verification and its simulated time all follow from this."""

    # Returns a rank's actions, given the number of ranks, that rank's stages and the number of micro-batches.
    order: Callable[[int, Sequence[int], int], list[Action]]
    # Returns the rank of each stage, given the number of ranks and of stages per rank.
    placement: Callable[[int, int], tuple[int, ...]] = _looped_placement
    stages_per_rank: int = 1
    any_stages_per_rank: bool = False  # if so, `stages_per_rank` is only the default
    splits_backward: bool = False  # whether weight gradients are deferred until the rank would idle

    @property
    def keeps_all_activations(self) -> bool:
        """Whether no backward starts before the last forward, so that memory grows with the micro-batches."""
        kinds = [kind for kind, _ in self.order(1, range(self.stages_per_rank), 64)]
        return Forward not in kinds[kinds.index(Backward) :]


# Among schedules that are equally good, `auto` takes the first.
SCHEDULES = {
    "gpipe": PipelineSchedule(_gpipe_order),
    "1f1b": PipelineSchedule(_1f1b_order),
    "interleaved": PipelineSchedule(_interleaved_order, stages_per_rank=2, any_stages_per_rank=True),
    "zero_bubble": PipelineSchedule(_1f1b_order, splits_backward=True),
    "zbv": PipelineSchedule(_zbv_order, _v_placement, stages_per_rank=2, splits_backward=True),
}


def place_stages(name: str, size: int, stages: int) -> tuple[int, ...] | None:
    """Returns the rank of each stage, or None if the schedule cannot run that many stages on `size` ranks."""
    if name not in SCHEDULES:
        raise ProgramError(f"there is no schedule {name!r}; the schedules are {', '.join(SCHEDULES)}")
    if min(size, stages) < 1:
        return None
    schedule = SCHEDULES[name]
    ranks = schedule.placement(size, stages // size if schedule.any_stages_per_rank else schedule.stages_per_rank)
    return ranks if len(ranks) == stages else None


def training_order(name: str, graph: StageGraph, rank: int, micro_batches: int, costs: Costs) -> RankOrder:
    """Returns a rank's forwards and backwards, with a micro-batch assigned to each action."""
    schedule = SCHEDULES[name]
    taken: Counter[Action] = Counter()
    order: RankOrder = []
    for kind, stage in schedule.order(graph.size, graph.stages_of(rank), micro_batches):
        index = taken[kind, stage]
        if index < micro_batches:
            taken[kind, stage] = index + 1
            split = schedule.splits_backward and costs.weights[stage] > 0
            order.append(Forward(index, stage) if kind is Forward else Backward(index, stage, split))
    return order


def evaluation_orders(graph: StageGraph, micro_batches: int) -> list[RankOrder]:
    """Returns each rank's forwards. Each micro-batch takes the earliest free ticks, which packs any placement."""
    ticks: list[dict[int, Forward]] = [{} for _ in range(graph.size)]
    last_taken = [0] * graph.stages
    for index in range(micro_batches):
        tick = 0
        for stage, rank in enumerate(graph.ranks):
            tick = max(tick, last_taken[stage]) + 1
            while tick in ticks[rank]:
                tick += 1
            ticks[rank][tick] = Forward(index, stage)
            last_taken[stage] = tick
    return [[taken[tick] for tick in sorted(taken)] for taken in ticks]
