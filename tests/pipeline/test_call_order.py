"""Ranks may iterate over a set in different orders. The result is then plain PyTorch's, or the model is refused."""

import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from odd_models import WIDTH, Three
from test_dataflow import case_of, layouts
from torch import nn

import phalanx
from support.models import VOCABULARY, Case, token_batch
from support.parity import check_parity, engine_for
from support.ranks import run_ranks

KEYS = ("left", "right")
SHIFTS = {"left": np.ones(WIDTH, dtype=np.float32), "right": np.arange(WIDTH, dtype=np.float32)}


def in_rank_order(items):
    """Stands for `set`, since forked ranks share a hash seed."""
    return sorted(set(items), reverse=dist.get_rank() % 2 == 1)


class Table(nn.Module):
    def forward(self, x, key):
        return x.cos() if key == "left" else x.sin()


class CountingTable(nn.Module):
    """Its side effect makes later stages replay the calls inside it, of which the first is the same for all keys."""

    calls = 0

    def forward(self, x, key):
        self.calls += 1
        return x.exp() * len(key)


class ByKey(Three):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.table, self.counting, self.act = compute, Table(), CountingTable(), nn.Tanh()
        self.heads = nn.ModuleDict({key: nn.Linear(WIDTH, WIDTH) for key in KEYS})
        self.gains = nn.ParameterDict({key: torch.rand(WIDTH) for key in KEYS})
        self.kept = {key: torch.arange(WIDTH) / len(key) for key in KEYS}
        for key in KEYS:
            self.register_buffer(key, torch.rand(WIDTH))

    def forward(self, x):
        parts = dict(zip(KEYS, (x.cos(), x.sin()), strict=True))
        found = {key: self.compute(self, x, key, parts) for key in in_rank_order(KEYS)}
        return self.c(self.b(self.a(x) + found["left"]) * found["right"]) - found["left"]


WAYS = (
    lambda model, x, key, parts: model.table(x, key),
    lambda model, x, key, parts: model.table(x, key=key),
    lambda model, x, key, parts: model.counting(x, key),
    lambda model, x, key, parts: model.heads[key](x),
    lambda model, x, key, parts: model.act(parts[key]),
    lambda model, x, key, parts: parts[key].exp(),
    lambda model, x, key, parts: x * model.gains[key],
    lambda model, x, key, parts: x * model.gains[key].float() + model.gains[key],
    lambda model, x, key, parts: x * getattr(model, key),
    lambda model, x, key, parts: x * model.kept[key],
    lambda model, x, key, parts: x + torch.from_numpy(SHIFTS[key]),
    lambda model, x, key, parts: x + torch.tensor(SHIFTS[key]),
    lambda model, x, key, parts: x[:, slice(0, 1) if key == "left" else slice(1, 2)],
    lambda model, x, key, parts: x.exp() + 1 if key == "left" else x.exp() * 2,
)


def homemade_models():
    for way in WAYS:
        check_parity(case_of(partial(ByKey, way)), layouts(micro_batch_size=2)[:1], rows=(3, 2))


def test_calls_in_another_order_are_matched_by_their_arguments():
    run_ranks(3, homemade_models)


def comparing(model, x, key, parts):
    """Python mirrors a comparison whose right side is a placeholder. Here the left side is never one."""
    kept, computed = model.kept[key], parts[key]
    return x * (kept > computed) + x * (kept <= computed) * (kept != computed) + x * (kept == computed)


def mirrored_comparisons():
    check_parity(case_of(partial(ByKey, comparing)), layouts(micro_batch_size=2)[:1], rows=(3, 2))


def test_a_comparison_is_matched_with_its_mirror_image():
    run_ranks(3, mirrored_comparisons)


def refusals():
    for way in (
        lambda model, x, key, parts: x.exp() * len(key),  # nothing tells the two calls of `exp` apart
        lambda model, x, key, parts: model.table(x, KEYS[dist.get_rank() % 2]),
        lambda model, x, key, parts: model.act(parts[KEYS[dist.get_rank() % 2]]),
        lambda model, x, key, parts: torch.addcmul(x, *(model.gains[each] for each in in_rank_order(KEYS))),
    ):
        case = case_of(partial(ByKey, way))
        with (
            engine_for(case, **layouts()[0]) as engine,
            pytest.raises(phalanx.UsageError, match=r"differs between ranks.*over a set.*PYTHONHASHSEED=0"),
        ):
            engine.train_step(*case.batches([2])[0])


def test_calls_that_cannot_be_matched_are_refused():
    run_ranks(3, refusals)


def two_kinds_of_attention(family):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=1,
    )
    config.rope_parameters["sliding_attention"]["rope_theta"] = 10.0
    return transformers.AutoModelForCausalLM.from_config(config)


def families():
    for family in ("gemma3_text", "olmo3"):
        case = Case(partial(two_kinds_of_attention, family), token_batch)
        source = sys.modules[type(case.model()).__module__]
        with mock.patch.object(source, "set", in_rank_order, create=True):
            check_parity(case, [{"config": {"pipeline": {"size": 2}, "micro_batch_size": 2}}], rows=(3, 2))


def test_transformers_models_that_loop_over_a_set_of_layer_types():
    run_ranks(2, families)
