"""Layers that torchao has converted to float8, under ZeRO. They emulate the matmul, since a CPU has none."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import phalanx
from support.models import Case, llama, token_batch
from support.parity import (
    STAGES,
    History,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    plain_update,
    sgd,
    share,
)
from support.ranks import run_ranks

pytestmark = pytest.mark.torchao
float8 = pytest.importorskip("torchao.float8")


def converted(build, recipe="tensorwise", **options):
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True, **options)
    return float8.convert_to_float8_training(build(), config=config)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def vectors(size, generator):
    return torch.randn(size, 16, generator=generator), torch.randn(size, 16, generator=generator)


def unlabelled_tokens(size, generator):
    ids = token_batch(size, generator)[0]["input_ids"]
    return {"input_ids": ids, "labels": ids}, None


def accumulate_plainly(case, batches, parts):
    model, history = case.model(), History()
    optimizer = sgd(model.parameters())
    for batch in batches:
        cuts = (tree_map_only(torch.Tensor, lambda tensor, n=n: tensor.chunk(parts)[n], batch) for n in range(parts))
        loss = sum(case.loss(model, *cut) for cut in cuts) / parts
        loss.backward()
        plain_update(model, optimizer, history, loss)
    return history


def scales_of_each_micro_batch(recipe):
    cases = Case(partial(converted, mlp, recipe), vectors, functional.mse_loss)
    for case in (cases, Case(partial(converted, llama, recipe), unlabelled_tokens)):
        batches = case.batches([8, 8, 8])
        expected = accumulate_plainly(case, batches, 4)
        more = [{"zero": {"stage": 3, "reshard": False}}, {"zero": {"stage": 3}, "activation_checkpointing": True}]
        for config in [*({"zero": {"stage": stage}} for stage in STAGES), *more]:
            config |= {"micro_batch_size": 2, "fuse_layers": False}  # a last bit may change how float8 rounds
            with warnings.catch_warnings(record=True) as seen, engine_for(case, config=config) as engine:
                warnings.simplefilter("always")
                results = [engine.train_step(*share(batch, engine)) for batch in batches]
                assert_same_history(history_of(engine, results), expected, str(config))
            assert sum("rowwise_with_gw_hp" in str(each.message) for each in seen) == engine.is_main


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_they_equal_one_process_with_the_same_micro_batches(recipe):
    run_ranks(2, scales_of_each_micro_batch, recipe)


def scales_of_each_token():
    case = Case(partial(converted, mlp, "rowwise_with_gw_hp"), vectors, functional.mse_loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*float8")
        check_parity(case, [{"stage": stage} for stage in STAGES], rows=(8, 8, 8))
    case = Case(partial(converted, llama), token_batch)
    with engine_for(case, stage=3, config={"precision": "bf16"}) as engine:
        batch = share(case.batches([4])[0], engine)
        assert engine.train_step(*batch).loss > engine.train_step(*batch).loss


def test_with_scales_for_each_token_they_equal_the_whole_batch():
    run_ranks(2, scales_of_each_token)


def test_fsdps_own_weight_class_is_refused():
    with pytest.raises(phalanx.UsageError, match="enable_fsdp_float8_all_gather"):
        phalanx.Engine(converted(mlp, enable_fsdp_float8_all_gather=True))
