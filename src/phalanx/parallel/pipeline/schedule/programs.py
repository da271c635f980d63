"""Schedules: pure functions from a number of micro-batches to programs."""

from collections.abc import Iterable
from math import inf, isclose

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Forward,
    Instruction,
    Program,
    Reduce,
    Share,
    Update,
)
from phalanx.parallel.pipeline.schedule.orders import evaluation_orders, place_stages, training_order
from phalanx.parallel.pipeline.schedule.simulator import simulate
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph
from phalanx.parallel.pipeline.schedule.timeline import time_orders
from phalanx.parallel.pipeline.schedule.transfers import with_transfers


def training(micro_batches: int, *, reduce_each: bool) -> Program:
    """One micro-batch at a time. Unless `reduce_each`, gradients add up locally and leave during the last."""
    program: list[Instruction] = []
    for index in range(micro_batches):
        program += [Forward(index), Backward(index, reduce=reduce_each or index == micro_batches - 1)]
    return (*program, Reduce(), Update())


def evaluation(micro_batches: int) -> Program:
    return (*map(Forward, range(micro_batches)), Reduce())


def pipeline_training(schedule: str, flow: StageGraph, micro_batches: int, costs: Costs) -> tuple[Program, ...]:
    """A program for each rank. Wrong costs can make it slow, but never wrong."""
    if place_stages(schedule, flow.size, flow.stages) != flow.ranks:
        raise ProgramError(f"the schedule {schedule} cannot run stages that are on ranks {flow.ranks}")
    _check_costs(costs, flow)
    orders = [training_order(schedule, flow, rank, micro_batches, costs) for rank in range(flow.size)]
    bodies = with_transfers(time_orders(orders, flow, micro_batches, costs), flow)
    return tuple((Share(), *body, Reduce(), Update()) for body in bodies)


def pipeline_evaluation(flow: StageGraph, micro_batches: int) -> tuple[Program, ...]:
    even = (1.0,) * flow.stages
    timelines = time_orders(evaluation_orders(flow, micro_batches), flow, micro_batches, Costs(even, even, even))
    return tuple((Share(), *body, Reduce()) for body in with_transfers(timelines, flow))


def fastest(schedules: Iterable[str], flow: StageGraph, micro_batches: int, costs: Costs) -> str:
    """The schedule with the least simulated time. Ties go to fewer live activations, then to the given order."""
    runs = {name: simulate(pipeline_training(name, flow, micro_batches, costs), costs) for name in schedules}
    if not runs:
        raise ProgramError("there is no schedule to choose from")
    least = min(run.time for run in runs.values())
    # The same costs added in another order differ in the last digits.
    tied = [name for name, run in runs.items() if isclose(run.time, least)]
    return min(tied, key=lambda name: (max(runs[name].peak_live), sum(runs[name].peak_live)))


def _check_costs(costs: Costs, flow: StageGraph) -> None:
    by_stage = costs.forward, costs.backward, costs.weights
    if any(len(times) != flow.stages for times in by_stage) or len(costs.finish) not in (0, flow.size):
        raise ProgramError(f"these are not the costs of {flow.stages} stages on {flow.size} ranks: {costs}")
    if not all(0 <= time < inf for times in (*by_stage, costs.finish, (costs.transfer,)) for time in times):
        raise ProgramError(f"costs must be finite and not negative: {costs}")
