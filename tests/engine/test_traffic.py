"""What a regular model's step sends, in which order, and what it keeps. Nothing here is timed."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from phalanx.distributed import Group
from phalanx.runtime.buffers import BufferPool
from support.models import CASES, Case, llama, token_batch
from support.parity import STAGES, engine_for, share
from support.ranks import run_ranks

DEEP = Case(partial(llama, num_hidden_layers=8), token_batch)
UNITS = 10  # the embedding, eight blocks with the final norm, and the head


def third_step(case, stage, micro_batch_size=None):
    """Collectives and block boundaries in order, and the pools' sizes before and after."""
    events, pools, issue, take = [], set(), Group._issue, BufferPool.take

    def record(group, what, *arguments):
        events.append((group.name, what))
        return issue(group, what, *arguments)

    def note_pool(pool, *arguments):
        pools.add(pool)
        return take(pool, *arguments)

    layout = dict(stage=stage, transport="shm", unit=4800, config={"micro_batch_size": micro_batch_size})
    with engine_for(case, **layout) as engine, mock.patch.object(BufferPool, "take", note_pool):
        *first, last = (share(batch, engine) for batch in case.batches([8, 8, 8]))
        for batch in first:
            engine.train_step(*batch)
        rounds, before = engine._collectives.extra_rounds, sum(pool.nbytes for pool in pools)
        for name, module in engine.model.named_modules():
            if name.endswith(".input_layernorm"):
                module.register_forward_pre_hook(lambda *_, name=name: events.append(("forward", name)))
                module.register_full_backward_hook(lambda *_, name=name: events.append(("backward", name)))
        with mock.patch.object(Group, "_issue", record):
            engine.train_step(*last)
        assert engine._collectives.extra_rounds == rounds
        return events, before, sum(pool.nbytes for pool in pools)


def position(events, kind, *words):
    return next(i for i, (group, what) in enumerate(events) if group == kind and all(w in what for w in words))


@pytest.mark.parametrize("stage", STAGES)
def test_a_steady_step_overlaps_reuses_and_sends_nothing_twice(stage):
    events, before, after = run_ranks(2, third_step, DEEP, stage, 2)[0]
    sent = Counter(what.split()[0] for group, what in events if group == "data")
    assert sum(group == "host" for group, _ in events) == 2
    assert sent["reduction"] == UNITS * (2 if stage >= 2 else 1)
    assert sent["sum"] == 1
    # At stage 3 backward finds the last two units still there, and needs no embedding.
    assert sent["gather"] == {0: 0, 3: 2 * (2 * UNITS - 3)}.get(stage, UNITS)
    assert after == before
    last_pass = events[
        max(i for i, event in enumerate(events) if event == ("forward", "model.layers.0.input_layernorm")) :
    ]
    assert position(last_pass, "data", "reduction", "layers.5") < position(last_pass, "backward", "layers.4")


def test_stage_3_gathers_one_block_ahead_and_holds_few():
    events, _, pooled = run_ranks(2, third_step, DEEP, 3)[0]
    gather = position(events, "data", "gather", "layers.4")
    assert position(events, "forward", "layers.3") < gather < position(events, "forward", "layers.4")
    block = 4 * sum(p.numel() for p in DEEP.model().model.layers[0].parameters())
    assert pooled < 7 * block  # three for weights and two for gradients, with padding and the two ends


@pytest.mark.parametrize("model", ["gpt2", "bert", "convnet"])
def test_ties_and_odd_orders_cost_no_vote_once_learned(model):
    events, before, after = run_ranks(2, third_step, CASES[model], 3)[0]
    assert sum(group == "host" for group, _ in events) == 2
    assert after == before


def frozen_state():
    model = CASES["llama"].model().requires_grad_(False)
    model.model.norm.requires_grad_(True)
    case = Case(lambda: model, token_batch)
    with engine_for(case, torch.optim.AdamW, stage=3, config={"precision": "bf16"}) as engine:
        engine.train_step(*share(case.batches([4])[0], engine))
        masters = [
            bucket.master.numel for bucket in engine._open_parts().zero._buckets if bucket.master is not bucket.values
        ]
        return (
            masters,
            len(engine._open_parts().zero.reducer._all),
            sum(bool(shard.state) for shard in engine._open_parts().zero.shards),
        )


def test_frozen_parameters_get_no_master_gradient_or_moments():
    assert run_ranks(2, frozen_state) == [([16], 1, 1)] * 2


def one_long_pass():
    with engine_for(DEEP, stage=3, transport="shm") as engine:
        batch, schedules = share(DEEP.batches([4])[0], engine), engine._collectives._schedules
        pool = engine._open_parts().zero._stores.device._pools[engine.device]

        def sizes(steps):
            for _ in range(steps):
                engine.train_step(*batch)
                engine.eval_step(*batch)
            return {name: len(schedule) for name, schedule in schedules.items()}, pool.nbytes

        usual = sizes(2)
        engine.model.generate(batch[0]["input_ids"], max_new_tokens=10, eos_token_id=None)
        assert sizes(0)[0] == usual[0]
        loss = sum(engine(**batch[0]).loss for _ in range(10)) + sum(p.pow(2).sum() for p in engine.model.parameters())
        engine.backward(loss)
        engine.step()
        assert sizes(0)[0]["train"] > 3 * usual[0]["train"]
        tapes_after, pooled = sizes(3)
        assert tapes_after == usual[0]
        assert pooled <= 1.2 * usual[1]


def test_one_long_pass_leaves_no_long_schedule_or_large_pool_behind():
    run_ranks(2, one_long_pass)
