"""Every schedule writes programs that verify, with the transfers where they belong."""

from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipelines import even_costs, graph_of, pipelines, seeded, with_skips

from phalanx.config.engine import PipelineConfig
from phalanx.parallel.pipeline.schedule import (
    SCHEDULES,
    Backward,
    Costs,
    Forward,
    Message,
    ProgramError,
    Reduce,
    Share,
    StageGraph,
    Transfer,
    Update,
    WeightBackward,
    pipeline_evaluation,
    pipeline_training,
    place_stages,
    verify,
)


def test_each_schedule_places_the_stages_that_it_can_run():
    names = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
    assert [place_stages(name, 3, 3) for name in names] == [(0, 1, 2)] * 4 + [None]
    assert [place_stages(name, 2, 4) for name in names] == [None, None, (0, 1, 0, 1), None, (0, 1, 1, 0)]
    assert {place_stages(name, 2, stages) for name in SCHEDULES for stages in (0, 1, 3, 5)} == {None}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_config_accepts_every_schedule(schedule):
    assert PipelineConfig(schedule=schedule).schedule == schedule


def test_gpipe_keeps_all_activations_and_the_others_do_not():
    names = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
    assert [SCHEDULES[name].keeps_all_activations for name in names] == [True] + [False] * 4


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("cost", [0.0, 1.0])
def test_any_number_of_micro_batches_verifies(schedule, cost):
    for size in range(1, 5):
        graph = with_skips(graph_of(schedule, size), Random(size))
        for count in range(2 * size + 2):
            verify(pipeline_training(schedule, graph, count, even_costs(graph, cost, cost, cost)), graph, count)


@seeded
@given(pipelines())
def test_uneven_costs_and_skips_verify(pipeline):
    _, graph, count, _ = pipeline
    programs = pipeline_training(*pipeline)
    verify(programs, graph, count)
    assert all(program[-1] == Update() for program in programs)


@seeded
@given(st.lists(st.integers(0, 4), min_size=1, max_size=8), st.integers(0, 9), st.integers(0, 99))
def test_evaluation_verifies_wherever_the_stages_are(owners, count, seed):
    graph = with_skips(StageGraph(tuple(sorted(set(owners)).index(owner) for owner in owners)), Random(seed))
    programs = pipeline_evaluation(graph, count)
    verify(programs, graph, count)
    assert {type(item) for program in programs for item in program} <= {Share, Forward, Transfer, Reduce}


def test_1f1b_on_two_ranks_batches_its_opposite_transfers():
    graph = graph_of("1f1b", 2)
    value, gradient = [Message(index, 0, 1) for index in (0, 1)], [Message(index, 1, 0) for index in (0, 1)]
    first, last = pipeline_training("1f1b", graph, 2, even_costs(graph))
    assert first[1:-2] == (
        Forward(0, 0),
        Transfer(1, send=value[0]),
        Forward(1, 0),
        Transfer(1, send=value[1], receive=gradient[0]),
        Backward(0, 0),
        Transfer(1, receive=gradient[1]),
        Backward(1, 0),
    )
    assert last[1:-2] == (
        Transfer(0, receive=value[0]),
        Forward(0, 1),
        Backward(0, 1),
        Transfer(0, send=gradient[0], receive=value[1]),
        Forward(1, 1),
        Backward(1, 1),
        Transfer(0, send=gradient[1]),
    )


@seeded
@given(pipelines())
def test_sends_follow_their_producer_and_no_opposite_pair_is_left_apart(pipeline):
    apart = set()
    for program in pipeline_training(*pipeline):
        for before, item in pairwise(program):
            if not isinstance(before, Transfer):
                work = before
            if not isinstance(item, Transfer):
                continue
            if sent := item.send:
                assert type(work) is (Forward if sent.source < sent.target else Backward)
                assert (work.micro_batch, work.stage) == (sent.micro_batch, sent.source)
            if isinstance(before, Transfer) and before.peer == item.peer:
                halves = {(bool(each.send), bool(each.receive)) for each in (before, item)}
                if halves == {(True, False), (False, True)}:
                    pair = before.send or before.receive, item.send or item.receive
                    assert pair not in apart
                    apart.add(pair)


@pytest.mark.parametrize("schedule", ["zero_bubble", "zbv"])
def test_only_a_backward_that_can_be_split_is_and_its_weights_come_in_order(schedule):
    graph = graph_of(schedule, 3)
    costs = Costs(
        (1.0,) * graph.stages, (1.0,) * graph.stages, tuple(float(stage != 1) for stage in range(graph.stages))
    )
    items = [item for program in pipeline_training(schedule, graph, 7, costs) for item in program]
    for stage in range(graph.stages):
        order = [item.micro_batch for item in items if isinstance(item, WeightBackward) and item.stage == stage]
        assert order == ([] if stage == 1 else list(range(7)))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: place_stages("1F1B", 2, 2), "no schedule '1F1B'; the schedules are gpipe, 1f1b"),
        (lambda: StageGraph((0, 2)), "every rank from 0 up needs a stage"),
        (lambda: StageGraph((0, 1, 2), frozenset({(1, 2)})), "from stage 1 to 2 is not a skip"),
        (lambda: StageGraph((0, 1, 2), frozenset({(0, 3)})), "not a skip among 3 stages"),
        (lambda: pipeline_training("zbv", StageGraph((0, 1)), 1, even_costs(StageGraph((0, 1)))), "zbv cannot run"),
        (
            lambda: pipeline_training("1f1b", StageGraph((0, 1)), 1, even_costs(StageGraph((0,)))),
            "not the costs of 2 stages",
        ),
        (
            lambda: pipeline_training("1f1b", StageGraph((0,)), 1, even_costs(StageGraph((0,)), float("nan"))),
            "must be finite",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, reason):
    with pytest.raises(ProgramError, match=reason):
        call()
