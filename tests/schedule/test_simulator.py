"""Simulated schedules have their published bubbles and memory."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from pipelines import even_costs, graph_of, pipelines, seeded

from phalanx.parallel.pipeline.schedule import (
    SCHEDULES,
    Costs,
    ProgramError,
    Simulation,
    fastest,
    pipeline_evaluation,
    pipeline_training,
    simulate,
    training,
)

SHAPES = [(1, 3), (2, 2), (2, 8), (3, 7), (4, 1), (4, 3), (4, 12), (6, 13)]  # ranks, micro-batches
FULL = [(size, count) for size, count in SHAPES if count >= 2 * size > 2]


def run(schedule, size, count, chunks=2, **times):
    graph = graph_of(schedule, size, chunks)
    costs = even_costs(graph, **times)
    return simulate(pipeline_training(schedule, graph, count, costs), costs)


@pytest.mark.parametrize(("size", "count"), SHAPES)
def test_gpipe_and_1f1b_have_one_bubble_and_different_memory(size, count):
    gpipe, alternating = run("gpipe", size, count, forward=0.7), run("1f1b", size, count, forward=0.7)
    bubbles = [1 - 2.7 * count / each.time for each in (gpipe, alternating)]
    assert bubbles == pytest.approx([(size - 1) / (count + size - 1)] * 2)
    assert gpipe.peak_live == (count,) * size
    assert alternating.peak_live == tuple(min(size - rank, count) for rank in range(size))


@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize(("size", "count"), [(2, 2), (2, 8), (3, 6), (4, 4), (4, 12)])
def test_interleaving_divides_the_bubble(size, count, chunks):
    bubble = 1 - 3 * chunks * count / run("interleaved", size, count, chunks).time
    assert bubble == pytest.approx((size - 1) / (chunks * count + size - 1))


@pytest.mark.parametrize(("size", "count"), FULL)
def test_split_backwards_leave_only_the_wait_for_the_first_forward(size, count):
    assert run("zero_bubble", size, count).time == 3 * count + size - 1 < run("1f1b", size, count).time
    assert run("zbv", size, count).time == 6 * count + size - 1


@seeded
@given(pipelines().filter(lambda pipeline: pipeline[0] in ("1f1b", "zero_bubble", "zbv")))
def test_no_costs_take_a_rank_past_the_memory_of_the_first_in_1f1b(pipeline):
    _, graph, _, costs = pipeline
    assert max(simulate(pipeline_training(*pipeline), costs).peak_live) <= graph.stages


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_costs_that_are_a_fifth_off_lose_little(schedule):
    graph, random, losses = graph_of(schedule, 4), Random(0), []
    for _ in range(8):
        real = Costs(*(tuple(random.uniform(0.8, 1.2) for _ in graph.ranks) for _ in range(3)))
        guessed, informed = (pipeline_training(schedule, graph, 12, costs) for costs in (even_costs(graph), real))
        losses.append(simulate(guessed, real).time / simulate(informed, real).time)
    assert max(losses) < 1.1


@pytest.mark.parametrize(("schedule", "time"), [("1f1b", 12 + 3), ("interleaved", 24 + 3), ("zbv", 24 + 6)])
def test_evaluation_idles_only_to_fill_and_drain(schedule, time):
    graph = graph_of(schedule, 4)
    result = simulate(pipeline_evaluation(graph, 12), even_costs(graph, finish=(9.0,) * 4))
    assert (result.time, result.peak_live) == (time, (1,) * 4)


def test_latency_and_collectives_add_to_the_time():
    assert run("1f1b", 2, 1, transfer=0.5).time == 6 + 2 * 0.5
    assert run("zbv", 1, 1, transfer=0.5).time == 6
    assert run("1f1b", 2, 1, finish=(2.0, 3.0)) == Simulation(9.0, (1, 1))
    assert run("1f1b", 2, 0) == Simulation(0.0, (0, 0))
    assert simulate([training(2, reduce_each=False)], Costs((1.0,), (2.0,), (0.0,))) == Simulation(6.0, (1,))


def test_a_program_that_hangs_has_no_time():
    graph = graph_of("1f1b", 2)
    first, last = pipeline_evaluation(graph, 1)
    with pytest.raises(ProgramError, match='rank 0 never gets past "reduce"'):
        simulate([first, last[:-1]], even_costs(graph))


def test_the_fastest_wins_then_the_leanest_then_the_first():
    graph = graph_of("1f1b", 4)
    costs = even_costs(graph, 0.1, 0.2, 0.1)
    names = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
    whole = replace(costs, weights=(0.0,) * 4)
    assert fastest(names, graph, 8, costs) == "zero_bubble"
    assert fastest(names, graph, 8, whole) == "1f1b"
    assert fastest(["gpipe", "zero_bubble", "1f1b"], graph, 8, whole) == "zero_bubble"
