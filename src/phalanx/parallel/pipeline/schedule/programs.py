"""Builds the programs of training and evaluation steps, with or without a pipeline."""

from collections.abc import Iterable
from math import inf, isclose

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Compute,
    Forward,
    Instruction,
    Meet,
    Program,
    Reduce,
    Share,
    Transfer,
    Update,
)
from phalanx.parallel.pipeline.schedule.orders import evaluation_orders, place_stages, training_order
from phalanx.parallel.pipeline.schedule.simulator import simulate
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph
from phalanx.parallel.pipeline.schedule.timeline import time_orders
from phalanx.parallel.pipeline.schedule.transfers import with_transfers


def training(micro_batches: int, *, reduce_each: bool) -> Program:
    """Returns the program for a single stage. Unless `reduce_each`, gradients are reduced only in the last backward."""
    program: list[Instruction] = []
    for index in range(micro_batches):
        program += [Forward(index), Backward(index, reduce=reduce_each or index == micro_batches - 1)]
    return (*program, Reduce(), Update())


def evaluation(micro_batches: int) -> Program:
    return (*map(Forward, range(micro_batches)), Reduce())


def pipeline_training(schedule: str, graph: StageGraph, micro_batches: int, costs: Costs) -> tuple[Program, ...]:
    """Returns a program for each rank. Wrong costs can make it slow, but never wrong."""
    if place_stages(schedule, graph.size, graph.stages) != graph.ranks:
        raise ProgramError(f"the schedule {schedule} cannot run stages that are on ranks {graph.ranks}")
    _check_costs(costs, graph)
    orders = [training_order(schedule, graph, rank, micro_batches, costs) for rank in range(graph.size)]
    bodies = with_transfers(time_orders(orders, graph, micro_batches, costs), graph)
    return tuple((Share(), *body, Reduce(), Update()) for body in bodies)


def pipeline_evaluation(graph: StageGraph, micro_batches: int) -> tuple[Program, ...]:
    even = (1.0,) * graph.stages
    timelines = time_orders(evaluation_orders(graph, micro_batches), graph, micro_batches, Costs(even, even, even))
    return tuple((Share(), *body, Reduce()) for body in with_transfers(timelines, graph))


def in_group(program: Program, micro_batches: int) -> Program:
    """Returns a program for one pipeline of an expert or context group, which may have fewer micro-batches than others.

    It leaves out the later ones, but meets the other pipelines at each of their computations.
    """
    kept: list[Instruction] = []
    for item in program:
        if isinstance(item, Transfer):
            halves = [each if each and each.micro_batch < micro_batches else None for each in (item.send, item.receive)]
            kept += [Transfer(item.peer, *halves)] if any(halves) else []
        elif isinstance(item, Compute):
            kept += [item, Meet(item)] if item.micro_batch < micro_batches else [Meet(item, only_serves=True)]
        else:
            kept.append(item)
    return tuple(kept)


def fastest(schedules: Iterable[str], graph: StageGraph, micro_batches: int, costs: Costs) -> str:
    """Returns the schedule of least simulated time. Ties go to fewer live activations, then to the given order."""
    runs = {name: simulate(pipeline_training(name, graph, micro_batches, costs), costs) for name in schedules}
    if not runs:
        raise ProgramError("there is no schedule to choose from")
    least = min(run.time for run in runs.values())
    # The same costs added in another order differ in the last digits.
    tied = [name for name, run in runs.items() if isclose(run.time, least)]
    return min(tied, key=lambda name: (max(runs[name].peak_live), sum(runs[name].peak_live)))


def _check_costs(costs: Costs, graph: StageGraph) -> None:
    by_stage = costs.forward, costs.backward, costs.weights
    if any(len(times) != graph.stages for times in by_stage) or len(costs.finish) not in (0, graph.size):
        raise ProgramError(f"these are not the costs of {graph.stages} stages on {graph.size} ranks: {costs}")
    if not all(0 <= time < inf for times in (*by_stage, costs.finish, (costs.transfer,)) for time in times):
        raise ProgramError(f"costs must be finite and not negative: {costs}")
