"""State dicts, and what closing gives back."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import phalanx
from support.models import CASES, Case, token_batch
from support.parity import STAGES, engine_for, share
from support.pretrained import assert_same_bits
from support.ranks import run_ranks

GPT2 = CASES["gpt2"]


def round_trip():
    other, batch = GPT2.model(seed=5), GPT2.batches([3])[0]
    for stage in STAGES:
        for precision in ("fp32", "bf16"):
            with engine_for(GPT2, stage=stage, config={"precision": precision}) as engine:
                assert_same_bits(engine.full_state_dict(), GPT2.model().state_dict())
                engine.load_state_dict(other.state_dict())
                state = engine.full_state_dict()
                assert_same_bits(state, other.state_dict())
                assert state["lm_head.weight"] is state["transformer.wte.weight"]
                expected = GPT2.model(seed=5).to(engine.model.dtype).eval()(**batch[0]).logits
                assert torch.equal(engine.predict(batch[0]).logits, expected)


def test_load_state_dict_is_the_inverse_of_full_state_dict():
    run_ranks(3, round_trip)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.zeros(1)}, "such as extra"),
        ({"gain": torch.zeros(2)}, r"gain should have shape \(\)"),
        ({"gain": None}, "lacks 1 of the model's keys, such as gain"),
    ],
)
def test_a_wrong_state_is_refused_before_anything_changes(change, message):
    case = CASES["mlp"]
    state = {key: value for key, value in {**case.model(seed=1).state_dict(), **change}.items() if value is not None}
    with engine_for(case, stage=3) as engine:
        with pytest.raises(phalanx.UsageError, match=message):
            engine.load_state_dict(state)
        assert_same_bits(engine.full_state_dict(), case.model().state_dict())


def close_and_wrap_again():
    batch, open_files = GPT2.batches([4])[0], []
    model = GPT2.model()
    case = Case(lambda: model, token_batch)
    for stage in STAGES:
        config = {"precision": "bf16", "activation_checkpointing": True}
        with engine_for(case, stage=stage, transport=("shm", "torch")[stage % 2], config=config) as engine:
            engine.train_step(*share(batch, engine))
            state = engine.full_state_dict()
        assert_same_bits(model.state_dict(), state)
        assert {(type(p), p.grad) for p in model.parameters()} == {(nn.Parameter, None)}
        assert not any({"forward", "generate"} & vars(m).keys() or m._forward_pre_hooks for m in model.modules())
        with pytest.raises(phalanx.UsageError, match="closed"):
            engine.train_step(*batch)
        engine.close()
        dist.barrier()
        open_files.append(len(os.listdir("/dev/fd")))
    assert open_files[2:] == open_files[:2]
    model(**batch[0]).loss.backward()
    assert all(parameter.grad.any() for parameter in model.transformer.h[0].mlp.parameters())


def test_closing_gives_back_a_plain_trained_model_and_leaks_nothing():
    run_ranks(2, close_and_wrap_again)
