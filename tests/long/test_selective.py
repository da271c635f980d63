"""Selective recomputation gives one process's numbers, and does not compute again what it keeps."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from long.long_cases import BUILDS, SEQUENCE_PARALLEL, check_layouts
from tensor.split_models import gpt2
from torch import nn
from torch.profiler import profile

import phalanx
from phalanx.model.fusion import matmul
from phalanx.model.fusion.matmul import is_faster_than_torchs
from support.models import token_batch
from support.parity import assert_close, sgd
from support.ranks import run_ranks

ATTENTION, MATMULS = ({"activation_checkpointing": each} for each in ("keep_attention", "keep_matmuls"))


def train_layouts(name, layouts):
    check_layouts(name, layouts)


def test_selective_recomputation_trains_as_one_process_does():
    layouts = [(3, MATMULS), (0, MATMULS | {"tensor": {"size": 2}}), (2, ATTENTION | {"mlp_tile_size": 4})]
    run_ranks(2, train_layouts, "llama", layouts)


@pytest.mark.full
@pytest.mark.parametrize("name", BUILDS)
def test_selective_recomputation_under_every_layout(name):
    others = [{"pipeline": {"size": 2}}, {"mlp_tile_size": 4}, {"context": {"size": 2}}]
    others += {"phi3": [], "mixture": [{"expert": {"size": 2}}]}.get(name, [SEQUENCE_PARALLEL])
    layouts = [(3, MATMULS), (3, ATTENTION), *((0, MATMULS | keys) for keys in others)]
    run_ranks(2, train_layouts, name, layouts, limit=300)


@pytest.mark.inductor
def test_selective_recomputation_in_compiled_blocks():
    run_ranks(1, train_layouts, "llama", [(3, MATMULS | {"compile": True})], limit=600)


def trained(model, config, batch, **arguments):
    """Returns the weights after a step, and how often each kernel ran."""
    torch.manual_seed(1)
    with phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu", **config}, **arguments) as engine:
        with profile() as profiler:
            engine.train_step(*batch)
        # A call that a dispatch mode answers is an event too, but it has no kernel inside it.
        events = (
            e for e in profiler.events() if not any(child.name == "PythonDispatchMode" for child in e.cpu_children)
        )
        return engine.full_state_dict(), Counter(event.name for event in events)


def seeded(build, **keys):
    torch.manual_seed(0)
    return build(**keys).train()


def test_what_is_kept_is_not_computed_again():
    batch, attention = (
        token_batch(2, torch.Generator().manual_seed(0)),
        "aten::_scaled_dot_product_flash_attention_for_cpu",
    )
    counts = []
    for setting in (False, "keep_matmuls", "keep_attention", True):
        config = {"activation_checkpointing": setting, "fuse_layers": False}
        calls = trained(seeded(BUILDS["llama"]), config, batch)[1]
        counts.append((calls[attention], calls["aten::mm"] + calls["aten::addmm"]))
    plain, again = counts[0][1], counts[-1][1]
    assert again > plain
    assert counts == [(2, plain), (2, plain + 2), (2, again), (4, again)]  # each block stops inside its last matmul


def test_dropout_draws_the_same_masks_and_offload_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr("phalanx.parallel.zero.activation_offload.SMALLEST_BYTES", 0)
    batch, keys = token_batch(2, torch.Generator().manual_seed(0)), {"attn_pdrop": 0.2, "resid_pdrop": 0.2}
    offloaded = MATMULS | {"activation_offload": True, "zero": {"offload_dir": str(tmp_path)}}
    plain, kept, moved = (trained(seeded(gpt2, **keys), each, batch)[0] for each in ({}, MATMULS, offloaded))
    assert_close(kept, plain)
    torch.testing.assert_close(moved, kept, rtol=0, atol=0)


@pytest.mark.skipif(not is_faster_than_torchs(), reason="torch's own bf16 matmul runs here")
def test_our_bf16_matmul_is_kept_too():
    batch, counts = token_batch(16, torch.Generator().manual_seed(0)), []
    for config in ({}, MATMULS):
        model = seeded(BUILDS["llama"], hidden_size=256, intermediate_size=256, num_key_value_heads=4)
        with mock.patch.object(matmul, "_widened_matmul", wraps=matmul._widened_matmul) as widened:
            state = trained(model, {"precision": "bf16", **config}, batch)[0]
        counts.append((widened.call_count, state))
    torch.testing.assert_close(*counts, rtol=0, atol=0)


class Overwriting(nn.Module):
    """Writes to a matmul's output as a native kernel would, which no version counter notices."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x)
        hidden.detach().numpy()[:] += 1
        return self.second(hidden.relu_()).tanh()


def test_an_output_may_be_overwritten_after_it_is_kept():
    x = torch.randn(3, 4)
    models = (seeded(lambda: nn.Sequential(Overwriting(), Overwriting())) for _ in "ab")
    states = [
        trained(model, config, (x, x), loss_fn=F.mse_loss)[0]
        for model, config in zip(models, ({}, MATMULS), strict=True)
    ]
    assert_close(*states)
