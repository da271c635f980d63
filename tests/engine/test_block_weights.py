"""At ZeRO-3 a block of library code computes on plain tensors, and whatever could tell gets the parameters."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import phalanx
from phalanx.parallel.zero.gatherer import Gatherer
from support.models import CASES, Case, llama, token_batch
from support.parity import check_parity, sgd, start_engine
from support.ranks import run_ranks

BLOCK = 5000  # elements, so that each of the Llama's blocks is a unit


def half_frozen_llama():
    model = llama()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("k_proj" not in name and "layers.0.input" not in name and "embed" not in name)
    return model


def check_layouts():
    tiles = {"activation_checkpointing": True, "mlp_tile_size": 8}
    configs = [{"precision": "fp32", **more} for more in ({"micro_batch_size": 2}, tiles)]
    layouts = [{"stage": 3, "unit": BLOCK, "config": config} for config in configs]
    check_parity(CASES["llama"], layouts, rows=(9, 9, 2, 9))
    check_parity(Case(half_frozen_llama, token_batch), layouts[:1], rows=(9, 9, 2, 9))


def test_it_trains_as_one_process():
    run_ranks(2, check_layouts)


@pytest.fixture
def engine():
    model = llama()
    with start_engine(model, sgd(model.parameters()), stage=3, unit=BLOCK, config={"precision": "fp32"}) as engine:
        yield engine


def single_reads(engine):
    """Counts the parameters that a step gathers through `ShardedParameter`."""
    [(inputs, _)] = CASES["llama"].batches([3])
    with mock.patch.object(Gatherer, "stored", autospec=True, side_effect=Gatherer.stored) as stored:
        engine.train_step(inputs)
    return stored.call_count


def test_only_the_first_call_and_blocks_with_hooks_read_each_parameter_by_itself(engine):
    block, seen = engine.model.model.layers[1], []
    assert [single_reads(engine) for _ in range(2)] == [3 + 3 * 9, 3]
    with block.mlp.up_proj.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight)):
        assert single_reads(engine) == 3 + 9
    with block.mlp.up_proj.weight.register_hook(lambda grad: None):
        assert single_reads(engine) == 3 + 9
    assert seen[0] is block.mlp.up_proj.weight and single_reads(engine) == 3


def test_an_error_inside_a_block_leaves_the_parameters_in_place(engine):
    single_reads(engine)
    before = list(engine.model.parameters())
    with pytest.raises(RuntimeError), torch.no_grad():
        engine.model.model.layers[0](torch.zeros(1, 2, 5))
    assert all(map(lambda now, then: now is then, engine.model.parameters(), before))


def test_a_write_to_a_lent_weight_is_refused():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    with start_engine(model, sgd(model.parameters()), stage=3, unit=16, config={"precision": "fp32"}) as engine:
        predict = partial(engine.predict, torch.arange(3))
        predict()
        model[0].max_norm = 0.1
        with pytest.raises(phalanx.UsageError, match="changed in place"):
            predict()
