"""A model's Python state moves as in one process that takes the micro-batches in turn, or the model is refused."""

import queue
import random
import re
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import stateful_models as stateful
import torch
from torch import nn

import phalanx
from phalanx.errors import PhalanxWarning
from support.parity import History, assert_close, assert_same_history, history_of, plain_update, sgd, start_engine
from support.ranks import run_ranks

ONE_EACH = {"size": 2, "split": ["c"], "schedule": "1f1b"}
TWO_EACH = {"size": 2, "split": ["b", "c", "d"], "schedule": "zbv"}
_GENERATOR = torch.Generator().manual_seed(0)
STEPS = [
    [tuple(torch.randn(2, samples, stateful.WIDTH, generator=_GENERATOR)) for samples in sizes]
    for sizes in ((1, 1, 1, 1), (1, 3, 2, 4, 1), (5, 2))
]


def fresh(build):
    stateful.reset()
    torch.manual_seed(0)
    return build()


def in_turn(build, steps=STEPS, call=lambda model, x: model(x)):
    model, history = fresh(build), History()
    optimizer = sgd(model.parameters())
    for step in steps:
        total = 0
        for x, target in step:
            loss = model.loss(call(model, x), target) * len(x) / sum(len(x) for x, _ in step)
            loss.backward()
            total += loss.detach()
        plain_update(model, optimizer, history, total)
        model.between_steps()
    return history


def engine_of(build, pipeline, **config):
    model = fresh(build)
    config = {"pipeline": pipeline, **config}
    return start_engine(model, sgd(model.parameters()), loss_fn=model.loss, transport="shm", config=config)


def check(builds, pipelines=(ONE_EACH, TWO_EACH), **config):
    for build in builds:
        expected = in_turn(build)
        for pipeline in pipelines:
            with engine_of(build, pipeline, **config) as engine:
                results = []
                for step in STEPS:
                    results.append(engine.train_step(micro_batches=step))
                    engine.model.between_steps()
                assert_same_history(history_of(engine, results), expected, f"{build.__name__}, {pipeline}")


def state_between_forwards():
    check([stateful.WarmingUp, stateful.CountingBlocks, stateful.LazyCaches, stateful.OwnGenerators])
    check([stateful.WithStatefulLoss, stateful.RareBuffer, stateful.RecomputedWithContext])
    check([stateful.WithWrappedLoss, stateful.HoldingData])


def test_counters_caches_and_generators_move_once_a_micro_batch():
    run_ranks(2, state_between_forwards)


def state_between_blocks():
    check([stateful.DrainedGlobals, stateful.DrainedAttribute, stateful.HookedInputs, stateful.Slotted])
    check([stateful.Tagged, stateful.RareReport])


def test_globals_closures_and_objects_carry_values_across_split_points():
    run_ranks(2, state_between_blocks)


def failed_step():
    with engine_of(stateful.WarmingUp, TWO_EACH) as engine:
        results = [engine.train_step(micro_batches=STEPS[0])]
        engine.model.between_steps()
        with pytest.raises((RuntimeError, phalanx.UsageError)):
            engine.train_step(micro_batches=[*STEPS[1], (torch.ones(1, 2), torch.ones(1, 2))])
        results.append(engine.train_step(micro_batches=STEPS[1]))
        assert_same_history(history_of(engine, results), in_turn(stateful.WarmingUp, STEPS[:2]))


def test_a_step_that_fails_leaves_the_state_as_it_was():
    run_ranks(2, failed_step)


def global_generators(build):
    random.seed(torch.distributed.get_rank())
    np.random.seed(torch.distributed.get_rank())
    before, numpy_before = random.getstate(), np.random.get_state()
    with engine_of(build, TWO_EACH) as engine:
        for step in STEPS:
            engine.train_step(micro_batches=step)
    assert random.getstate() == before
    np.testing.assert_equal(np.random.get_state(), numpy_before)
    return engine.model.draws


@pytest.mark.parametrize("build", [stateful.GlobalGenerators, stateful.RareDraw])
def test_all_stages_draw_the_same_python_numbers_and_new_ones_for_each_micro_batch(build):
    first, second = run_ranks(2, global_generators, build)
    assert first == second
    assert len(set(first)) == len(first) == sum(map(len, STEPS))


def functions_inside_a_stage():
    def functions():
        return [vars(module)[name] for module in (random, np.random) for name in module.__all__]

    def compare(*_):
        assert functions() == before

    before = functions()
    with engine_of(stateful.GlobalGenerators, ONE_EACH) as engine:
        for block in (engine.model.a, engine.model.d):
            block.register_forward_hook(compare)
        engine.train_step(micro_batches=STEPS[0])
    compare()


def test_the_functions_of_random_and_numpy_are_not_replaced():
    run_ranks(2, functions_inside_a_stage)


def thread_that_draws_too():
    """On rank 1, another thread takes a number from the generator in the middle of a forward."""
    interruptions = queue.SimpleQueue()

    def interrupt(*_):
        if torch.distributed.get_rank() and not interruptions.empty():
            interruptions.get()
            thread = threading.Thread(target=random.random)
            thread.start()
            thread.join()

    with engine_of(stateful.GlobalGenerators, ONE_EACH) as engine:
        engine.model.b.register_forward_hook(interrupt)
        engine.train_step(micro_batches=STEPS[0])
        interruptions.put(None)
        engine.train_step(micro_batches=STEPS[1])
        for _ in range(100):
            interruptions.put(None)
        with pytest.raises(phalanx.UsageError, match="if another thread draws from them too"):
            engine.train_step(micro_batches=STEPS[2])
    return engine.model.draws


def test_a_step_is_repeated_if_a_thread_disturbs_the_models_draws_and_refused_if_it_keeps_doing_so():
    first, second = run_ranks(2, thread_that_draws_too)
    assert first == second
    assert len(first) == len(STEPS[0]) + len(STEPS[1])


class Trainer:
    """Its hooks and loss use some of its attributes, and a thread others while a stage runs."""

    def __init__(self):
        self.features, self.losses, self.gradients, self.sizes, self.fetched = [], [], [], {}, []
        self.requests = queue.Queue()
        threading.Thread(target=self.fetch, daemon=True).start()

    def fetch(self):
        while self.requests.get():
            self.fetched.append((random.random(), np.random.rand()))
            self.requests.task_done()

    def note(self, block, args, output):
        self.requests.put(True)
        self.requests.join()
        self.features.append(output)
        self.sizes["latest"] = output.std().item()

    def note_gradient(self, gradient):
        self.gradients.append(gradient)

    def loss(self, output, target):
        self.requests.put(True)
        self.requests.join()
        output.register_hook(self.note_gradient)
        self.losses.append(loss := (output - target + sum(self.features)).square().mean())
        self.features.clear()
        return loss


def trainer_with_a_thread():
    random.seed(0)
    np.random.seed(0)
    model, count = fresh(stateful.Four), sum(map(len, STEPS))
    with warnings.catch_warnings(action="error", category=PhalanxWarning):
        trainer, config = Trainer(), {"pipeline": TWO_EACH}
        with start_engine(model, sgd(model.parameters()), loss_fn=trainer.loss, config=config) as engine:
            for step in STEPS:
                with model.a.register_forward_hook(trainer.note), model.c.register_forward_hook(trainer.note):
                    engine.train_step(micro_batches=step)
                assert trainer.features == []
    if engine.is_main:
        pythons, numpys = random.Random(0), np.random.RandomState(0)
        assert len(trainer.losses) == len(trainer.gradients) == count < len(trainer.fetched)
        assert trainer.fetched == [(pythons.random(), numpys.rand()) for _ in trainer.fetched]


def test_a_trainers_records_are_complete_and_its_threads_are_left_alone():
    run_ranks(2, trainer_with_a_thread)


def marks_behind_checks():
    with engine_of(stateful.MarkedWithKeywords, {"size": 2}) as engine:
        results = [engine.train_step(micro_batches=[({"x": x}, y) for x, y in step]) for step in STEPS]
        expected = in_turn(stateful.MarkedWithKeywords, call=lambda model, x: model(x=x))
        assert_same_history(history_of(engine, results), expected)
    with pytest.raises(phalanx.UsageError, match=r"cannot be found without an input, .* fails with KeyError"):
        engine_of(stateful.MarkedBeyondDryRun, {"size": 2})


def test_marks_are_found_behind_keywords_and_conversions_or_the_true_obstacle_is_named():
    run_ranks(2, marks_behind_checks)


WRITES = (
    lambda bias: bias.clamp_(-0.1, 0.1),
    lambda bias: bias.data.view(2, -1)[0].mul_(2),
    lambda bias: setattr(bias, "data", bias * 2),
    lambda bias: bias.detach().__setitem__(0, 1),
    lambda bias: torch.add(bias, 1, out=bias),
    lambda bias: torch._foreach_mul_([bias], 2),
    nn.init.zeros_,
)
REFUSED = {
    stateful.Feedback: "stage 1 changes previous and stage 0 uses it too",
    stateful.FeedbackList: r"stage 1 changes memory\[-1\] and stage 0 uses it too",
    stateful.SharedAverage: "stage 0 changes average and stage 1 uses it too",
    stateful.WritingInputs: "changes an input or an earlier stage's value through `.data`",
    stateful.CheckpointAroundSplit: "a backward pass reaches across the split point",
    **{partial(stateful.Writing, write): "its forward changes parameter d.bias" for write in WRITES},
}


def refusals():
    for build, message in REFUSED.items():
        with engine_of(build, ONE_EACH) as engine:
            with pytest.raises(phalanx.UsageError, match=message):
                engine.train_step(micro_batches=STEPS[0])
            assert_close(engine.full_state_dict(), fresh(build).state_dict())
    with engine_of(stateful.RareSharedBuffer, ONE_EACH) as engine:
        engine.train_step(micro_batches=STEPS[0])
        with pytest.raises(phalanx.UsageError, match="stage 1 changes total and stage 0 uses it too"):
            engine.train_step(micro_batches=STEPS[1])
    with pytest.raises(phalanx.UsageError, match="b is TorchScript"):
        engine_of(stateful.Scripted, ONE_EACH)


def test_state_that_would_differ_from_one_process_is_refused_by_name():
    run_ranks(2, refusals)


def stale_reads():
    cases = [
        ("a.gain", stateful.store_gain, lambda model, x: x * model.a.gain),
        ("a.gain", stateful.store_gain, lambda model, x: x if model.a.gain < 1e9 else -x),
        ("stats.gains[-1]", stateful.store_item, lambda model, x: x * model.stats["gains"][0]),
        ("hidden", stateful.store_hidden, lambda model, x: x if model.hidden is None else x + model.hidden[0]),
        ("hidden", stateful.store_hidden, lambda model, x: -x if isinstance(model.hidden, tuple) else x),
        ("warm", stateful.store_flag, lambda model, x: 2 * x if model.warm else x),
        ("d.mean", stateful.store_on_last_block, lambda model, x: x + getattr(model.d, "mean", 0)),
        ("stateful_models.FORWARDS", stateful.store_global, lambda model, x: x + stateful.FORWARDS),
    ]
    for name, store, read in cases:
        for pipeline, last in ((ONE_EACH, 1), (TWO_EACH, 3)):
            build = partial(stateful.LateState, store, read)
            with engine_of(build, pipeline) as engine:
                message = f"stage {last} sets {name} in forward and stage 0 reads it in the next forward"
                with pytest.raises(phalanx.UsageError, match=re.escape(message)):
                    engine.train_step(micro_batches=STEPS[0])
                model = engine.model
                assert (model.a.gain, model.stats, model.hidden, model.warm) == (1.0, {"gains": [1.0]}, None, False)
                assert not hasattr(model.d, "mean")
                assert_close(engine.full_state_dict(), fresh(build).state_dict())

    def read_rarely(model, x):
        return x * model.a.gain if stateful.is_rare(x) else x

    with engine_of(partial(stateful.LateState, stateful.store_gain, read_rarely), ONE_EACH) as engine:
        engine.train_step(micro_batches=STEPS[0])
        with pytest.raises(phalanx.UsageError, match=r"stage 1 sets a\.gain in forward and stage 0 reads it"):
            engine.train_step(micro_batches=STEPS[1])


def test_reading_what_a_later_stage_set_in_the_previous_forward_is_refused():
    run_ranks(2, stale_reads)


def unread_statistics():
    with warnings.catch_warnings(action="error", category=PhalanxWarning):
        check([stateful.UnreadStatistics])


def test_what_a_later_stage_sets_and_no_earlier_one_reads_is_accepted_without_a_warning():
    run_ranks(2, unread_statistics)


def teacher_in_the_loss():
    with start_engine(stateful.Four(), transport="shm") as teacher:

        class Student(stateful.Four):
            def loss(self, output, target):
                return super().loss(output, teacher.predict(target))

        refusal = "needs all ranks, so it cannot be called in a pipeline stage"
        with engine_of(Student, ONE_EACH) as engine, pytest.raises(phalanx.UsageError, match=refusal):
            engine.train_step(micro_batches=STEPS[0])
        assert teacher.predict(STEPS[0][0][0]).shape == (1, stateful.WIDTH)


def test_another_engines_call_inside_a_stage_is_refused_at_once():
    run_ranks(2, teacher_in_the_loss)
