"""`zero.reshard`, and the sum over replicas: the same result for less traffic."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import phalanx
from phalanx.distributed import Group
from phalanx.parallel.zero import resharding
from phalanx.runtime.memory_use import MemoryUse
from support.models import CASES, Case, llama, token_batch
from support.parity import assert_close, assert_same_history, check_parity, engine_for, history_of, share, train_plain
from support.ranks import run_ranks

DEEP = Case(partial(llama, num_hidden_layers=4), token_batch)
UNITS = 6  # the embedding, four blocks with the final norm, and the head
RESHARDED = 2 * UNITS - 3  # all-gathers for each micro-batch


def layout(reshard, replicas=1, stage=3, transport="strict", **config):
    zero = {"stage": stage, "reshard": reshard, "replicas": replicas}
    return {"transport": transport, "unit": 4800, "config": {"zero": zero, **config}}


@contextmanager
def traffic():
    """What the engine's collectives are for, in order."""
    sent, issue = [], Group._issue

    def record(group, what, *arguments):
        sent.append(what)
        return issue(group, what, *arguments)

    with mock.patch.object(Group, "_issue", record):
        yield sent


def counts(work, *arguments):
    with traffic() as sent:
        work(*arguments)
    kinds = Counter(what.split()[0] for what in sent)
    return kinds["gather"], kinds["reduction"]


def memory(free):
    return mock.patch.object(resharding, "memory_use", lambda _: MemoryUse(0, 0, free))


def kept_models_equal_one_process():
    for name in ("llama", "gpt2", "convnet"):
        layouts = [layout(False, micro_batch_size=2, clip_grad_norm=0.5), layout("auto", transport="torch")]
        check_parity(CASES[name], [{**each, "unit": 1} for each in layouts], rows=(9, 9, 9, 2, 8))
    check_parity(DEEP, [layout(False, activation_checkpointing=True), layout(False, pipeline={"size": 2})])


def a_step_gathers_and_reduces_once():
    with engine_for(DEEP, **layout(False, micro_batch_size=1)) as engine:
        first, second = (share(batch, engine) for batch in DEEP.batches([6, 5]))  # one rank has fewer micro-batches
        engine.train_step(*first)
        assert counts(engine.train_step, *second) == (UNITS, UNITS)
        assert counts(engine.eval_step, *first) == (UNITS, 0)
        assert counts(engine.train_step, *first) == (0, UNITS)
        state = engine.full_state_dict()
        before = engine.eval_step(*first).loss
        with torch.no_grad(), pytest.raises(phalanx.UsageError, match="changed in place"):
            engine.model.lm_head.weight.zero_()
        assert engine.eval_step(*first).loss == before
        engine.load_state_dict({name: 0.5 * value for name, value in state.items()})
        assert engine.eval_step(*first).loss != before


def manual_loop(engine, sizes):
    """Returns the history and each step's counts, for steps of one sample a micro-batch."""
    results, sent = [], []

    def step(inputs):
        for row in range(len(inputs["input_ids"])):
            sample = {key: value[row : row + 1] for key, value in inputs.items()}
            if count := int((sample["labels"][:, 1:] != -100).sum()):
                engine.backward(engine(**sample).loss * count, count)
        results.append(engine.step())

    for batch in DEEP.batches(sizes):
        sent.append(counts(step, share(batch, engine)[0]))
    assert_same_history(history_of(engine, results), train_plain(DEEP, DEEP.batches(sizes)))
    return sent


def a_manual_loop_may_change_its_length():
    with engine_for(DEEP, **layout(False)) as engine:
        sent = manual_loop(engine, (6, 6, 3, 8))
    assert sent[:3] == [(UNITS, UNITS)] * 3
    assert sent[3][0] == UNITS


def auto_keeps_what_fits_on_every_rank():
    states = []
    for reshard in (True, "auto"):
        with engine_for(DEEP, **layout(reshard, micro_batch_size=2)) as engine:
            small = share(DEEP.batches([8])[0], engine)
            large = {key: value.repeat(1, 2) for key, value in small[0].items()}, None
            kept, plenty = engine._open_parts().zero.kept, 1 << 40
            two_units = 2 * 2 * sum(kept._sizes[-2:])  # two ranks share it, and half stays free
            steps = [(plenty, small)] * 3 + [(plenty * engine.rank, small), (two_units, small)]
            gathers = []
            for free, batch in [*steps, (plenty, large), (plenty, large)]:
                with memory(free):
                    gathers.append(counts(engine.train_step, *batch)[0])
                assert not kept.units
            states.append(engine.full_state_dict())
    usual = 2 * RESHARDED
    assert gathers[1:] == [usual, UNITS, usual, usual - 2, usual, UNITS]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def auto_keeps_nothing_where_that_is_no_gain_or_memory_is_short():
    for options in (layout("auto", transport="shm"), layout("auto")):
        if options["transport"] != "shm":
            options["config"]["zero"]["offload_params"] = "cpu"
        with engine_for(DEEP, **options) as engine, memory(1 << 40):
            batch = share(DEEP.batches([4])[0], engine)
            assert [counts(engine.train_step, *batch)[0] for _ in range(4)][-1] == RESHARDED


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(kept_models_equal_one_process, marks=pytest.mark.slow),
        a_step_gathers_and_reduces_once,
        a_manual_loop_may_change_its_length,
        auto_keeps_what_fits_on_every_rank,
        auto_keeps_nothing_where_that_is_no_gain_or_memory_is_short,
    ],
)
def test_on_two_ranks(check):
    run_ranks(2, check)


def replicas_are_summed_during_backward():
    with engine_for(DEEP, **layout(True, replicas=2, stage=2, micro_batch_size=1)) as engine:
        batches = DEEP.batches([8, 7])
        results = [engine.train_step(*share(batches[0], engine))]
        with traffic() as sent:
            results.append(engine.train_step(*share(batches[1], engine)))
        assert_close(history_of(engine, results).state, train_plain(DEEP, batches).state)
    sums = [at for at, what in enumerate(sent) if what.endswith("over the replicas")]
    last_reduction = max(at for at, what in enumerate(sent) if what.startswith("reduction"))
    assert len(sums) == UNITS
    assert sums[-2] < last_reduction
    for reshard in (True, False):  # longer and shorter steps than the one before
        with engine_for(DEEP, **layout(reshard, replicas=2)) as engine:
            manual_loop(engine, (8, 4, 12))


@pytest.mark.slow
def test_replicas_are_summed_during_backward():
    run_ranks(4, replicas_are_summed_during_backward)


def test_a_pipeline_refuses_to_reshard():
    with pytest.raises(phalanx.ConfigError, match="cannot be true under a pipeline"):
        phalanx.Config.from_mapping({"zero": {"stage": 3, "reshard": True}, "pipeline": {"size": 2}})
