"""The verifier agrees with a run that shares none of its code, and says why it refuses."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pipelines import even_costs, graph_of, pipelines, seeded, uneven_costs, with_skips

from phalanx import Error
from phalanx.parallel.pipeline.schedule import (
    SCHEDULES,
    Backward,
    Forward,
    Meet,
    Message,
    ProgramError,
    Reduce,
    Share,
    StageGraph,
    Transfer,
    Update,
    WeightBackward,
    in_group,
    pipeline_evaluation,
    pipeline_training,
    verify,
    verify_group,
)


def runs_to_the_end(programs, graph, count):
    """Runs one instruction at a time, and keeps a history of all that has happened."""
    edges = [(stage, stage + 1) for stage in range(len(graph.ranks) - 1)] + list(graph.skips)
    queues, history, held = [list(program) for program in programs], [], []  # held: (rank, message)

    def compute(rank, item):
        index, stage = item.micro_batch, item.stage
        if graph.ranks[stage] != rank or history[:1] != [Share()] or Reduce() in history:
            return False
        if isinstance(item, WeightBackward):
            return Backward(index, stage, split=True) in history
        if isinstance(item, Backward) and Forward(index, stage) not in history:
            return False
        links = edges if isinstance(item, Forward) else [edge[::-1] for edge in edges]
        for message in (Message(index, *link) for link in links):
            if message.source == stage:
                held.append((rank, message))
            elif message.target == stage:
                if (rank, message) not in held:
                    return False
                held.remove((rank, message))
        return True

    def move(rank, item):
        if (rank, item.send) not in held or history[:1] != [Share()] or Reduce() in history:
            return False
        held.remove((rank, item.send))
        held.append((item.peer, item.send))
        return True

    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        for rank, item in enumerate(heads):
            if isinstance(item, Forward | Backward | WeightBackward):
                movers, sound = [rank], compute(rank, item)
                history.append(item)
                break
            if isinstance(item, Transfer) and heads[item.peer] == Transfer(rank, item.receive, item.send):
                movers = [rank, item.peer]
                sound = all(move(mover, heads[mover]) for mover in movers if heads[mover].send)
                break
            if isinstance(item, Share | Reduce | Update) and heads == [item] * len(heads):
                movers = range(len(heads))
                sound = item == Share() or (Share() if item == Reduce() else Reduce()) in history
                history.append(item)
                break
        else:
            return False
        if not sound:
            return False
        for mover in movers:
            queues[mover].pop(0)

    wanted = [Share(), Reduce()] + [Update()] * (Update() in history)
    for key in ((index, stage) for index in range(count) for stage in range(len(graph.ranks))):
        wanted.append(Forward(*key))
        if Update() in history:
            wanted += (
                [Backward(*key)] if Backward(*key) in history else [Backward(*key, split=True), WeightBackward(*key)]
            )
    return not held and Counter(history) == Counter(wanted)


def verifies(programs, graph, count):
    try:
        verify(programs, graph, count)
    except ProgramError:
        return False
    return True


def damaged(programs, random):
    programs = [list(program) for program in programs]
    program = random.choice(programs)
    at, other = random.randrange(len(program)), random.randrange(len(program))
    how = random.choice(["drop", "swap", "neighbours", "neighbours"])
    if how == "drop":
        del program[at]
    else:
        other = at - 1 if how == "neighbours" else other
        program[at], program[other] = program[other], program[at]
    return [tuple(program) for program in programs]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_damaged_program_gets_the_verdict_of_a_step_by_step_run(schedule):
    random, verdicts = Random(schedule), Counter()
    for _ in range(25):
        graph, count = with_skips(graph_of(schedule, random.randint(1, 3)), random), random.randint(0, 4)
        training = pipeline_training(schedule, graph, count, uneven_costs(graph, random))
        for whole, tries in (training, 12), (pipeline_evaluation(graph, count), 3):
            assert runs_to_the_end(whole, graph, count)
            for programs in (damaged(whole, random) for _ in range(tries)):
                verdict = verifies(programs, graph, count)
                assert verdict == runs_to_the_end(programs, graph, count), programs
                verdicts[verdict] += tuple(programs) != whole
    assert min(verdicts[True], verdicts[False]) >= 20


def refusal(programs, graph, count):
    with pytest.raises(Error) as caught:
        verify(programs, graph, count)
    return str(caught.value)


def test_two_sends_that_face_each_other_are_refused_with_their_cycle():
    graph = graph_of("1f1b", 2)
    programs = []
    for program in pipeline_training("1f1b", graph, 2, even_costs(graph)):
        programs.append(())
        for item in program:
            batched = isinstance(item, Transfer) and item.send and item.receive
            programs[-1] += (replace(item, receive=None), replace(item, send=None)) if batched else (item,)
    assert refusal(programs, graph, 2) == (
        'the program would hang: rank 0 waits at "send of micro-batch 1 from stage 0 to 1" for rank 1, '
        'which waits at "send of micro-batch 0 from stage 1 to 0" for rank 0'
    )


def test_a_rank_that_only_waits_for_the_cycle_is_not_blamed():
    graph = graph_of("gpipe", 3)
    first, middle, last = pipeline_evaluation(graph, 1)
    assert refusal([first, middle, (Share(), Reduce())], graph, 1) == (
        'the program would hang: rank 1 waits at "send of micro-batch 0 from stage 1 to 2" for rank 2, '
        'which waits at "reduce" for rank 1'
    )
    assert refusal([first, middle, last[:-1]], graph, 1).endswith(
        'rank 0 waits at "reduce" for rank 2, which has finished'
    )


@seeded
@given(pipelines(), st.data())
def test_the_pipelines_of_a_group_finish_with_any_numbers_of_micro_batches(arguments, data):
    _, graph, most, _ = arguments
    counts = [most, *data.draw(st.lists(st.integers(0, most), min_size=1, max_size=2))]
    for programs in (pipeline_training(*arguments), pipeline_evaluation(graph, most)):
        verify_group([[in_group(program, count) for program in programs] for count in counts], graph, counts)


def test_programs_that_are_sound_alone_are_refused_if_their_all_to_alls_would_hang():
    graph = graph_of("1f1b", 2)

    def grouped(schedule, count):
        return [in_group(each, count) for each in pipeline_training(schedule, graph, count, even_costs(graph))]

    with pytest.raises(ProgramError, match=r'hang: .*waits at "all-to-alls in .* of micro-batch .*" for rank'):
        verify_group([grouped("1f1b", 3), grouped("gpipe", 3)], graph, [3, 3])
    with pytest.raises(ProgramError, match="would hang"):  # the shorter pipeline does not serve the longer one
        verify_group([grouped("1f1b", 3), grouped("1f1b", 2)], graph, [3, 2])
    unmet = [tuple(item for item in program if item != Meet(Forward(1, 1))) for program in grouped("1f1b", 2)]
    with pytest.raises(ProgramError, match='rank 1 does not meet its group at "forward of micro-batch 1 on stage 1"'):
        verify_group([unmet, unmet], graph, [2, 2])


VALUE = Message(0, 0, 1)


@pytest.mark.parametrize(
    ("ranks", "bodies", "reason"),
    [
        ((0, 1), [[]], "1 programs for 2 ranks"),
        ((0,), [[Transfer(0, VALUE)]], "rank 0 cannot have rank 0 as the peer"),
        ((0,), [[Transfer(-1, VALUE)]], "rank 0 cannot have rank -1 as the peer"),
        ((0, 1), [[Transfer(1)], [Transfer(0)]], "must send or receive"),
        ((0, 1), [[Transfer(1, VALUE)], [Transfer(0, None, VALUE)]], "no such message to send"),
        ((0, 1, 2), [[Forward(0), Transfer(2, VALUE)], [], [Transfer(0, None, VALUE)]], "stage 1 is not on rank 2"),
        ((0, 1), [[Forward(0, 1)], []], "does not hold that stage"),
        ((0,), [[Forward(1)]], "no such micro-batch"),
        ((0, 0), [[Forward(0, 1)]], "micro-batch 0 from stage 0 to 1 has not arrived"),
        ((0,), [[Backward(0)]], '"backward of micro-batch 0 on stage 0", but the forward of .* is due'),
        ((0,), [[Forward(0), Backward(0), WeightBackward(0, 0)]], "nothing left to do"),
        ((0,), [[Forward(0), Backward(0, split=True)]], "without the weights of micro-batch 0 on stage 0"),
        ((0,), [[Forward(0), Reduce(), Backward(0)]], "only work and transfers"),
    ],
)
def test_a_problem_is_named(ranks, bodies, reason):
    with pytest.raises(ProgramError, match=reason):
        verify([(Share(), *body, Reduce(), Update()) for body in bodies], StageGraph(ranks), 1)
