"""MLPs and experts in tiles give one process's numbers, and a layer that mixes positions is never tiled."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from long.long_cases import BUILDS, SEQUENCE_PARALLEL, TILED, check_layouts, counting_tiles, mixture
from quantization import qlora
from torch import nn

import phalanx
from phalanx.errors import ConfigError, PhalanxWarning
from phalanx.finetune.config import LoraConfig
from phalanx.finetune.model.lora import with_adapter
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.model.positionwise import why_not_positionwise
from phalanx.model.tiles import run_in_tiles
from support.models import Case, token_batch
from support.parity import assert_close, assert_same_history, check_parity, history_of, sgd, share, start_engine
from support.ranks import run_ranks

PIPELINE = {"pipeline": {"size": 2}}
EVERY_LAYOUT = [
    (0, {"mlp_tile_size": 4}),
    (2, TILED | {"micro_batch_size": 1}),
    (3, TILED),
    (3, {"mlp_tile_size": 7}),
    (0, TILED | {"tensor": {"size": 2}}),
    (0, TILED | PIPELINE),
]


def train_layouts(layouts_by_model):
    for name, layouts in layouts_by_model.items():
        check_layouts(name, layouts)


def test_tiles_train_as_one_process_does():
    layouts = {
        "llama": [(3, TILED), (0, TILED | SEQUENCE_PARALLEL), (0, TILED | PIPELINE)],
        "lora": [(0, TILED | {"tensor": {"size": 2}})],
        "mixture": [(3, TILED)],
    }
    run_ranks(2, train_layouts, layouts)


@pytest.mark.full
@pytest.mark.parametrize("name", BUILDS)
def test_tiles_under_every_layout(name):
    split = [(3, TILED | SEQUENCE_PARALLEL), (0, {"mlp_tile_size": 5} | SEQUENCE_PARALLEL)]
    run_ranks(2, train_layouts, {name: EVERY_LAYOUT + ([] if name in ("phi3", "mixture") else split)}, limit=300)


@pytest.mark.full
@pytest.mark.parametrize("keys", [{"context": {"size": 2}}, {"expert": {"size": 2}}])
def test_tiles_under_context_and_expert_parallelism(keys):
    run_ranks(2, train_layouts, {"mixture": [(0, TILED | keys), (3, TILED | keys)]}, limit=300)


@pytest.mark.inductor
def test_tiles_in_compiled_blocks():
    run_ranks(1, train_layouts, {"llama": [(3, TILED | {"compile": True})]}, limit=600)


def adapted_experts():
    model = with_adapter(mixture(), LoraConfig(rank=2), SFTTask()).to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        nn.init.normal_(tensor, std=0.2)
    assert any("experts" in name and "lora_" in name for name, _ in model.named_parameters())
    return model


def train_adapters(folders):
    with counting_tiles() as tiled:
        check_parity(Case(adapted_experts, token_batch), [{"stage": 3, "config": TILED}], rows=(4, 3))
    assert 3 in tiled  # the experts
    for folder in folders:
        histories = []
        for stage, keys in ((0, {}), (3, TILED)):
            model = qlora.with_adapter(qlora.loaded(folder))
            layout = {"stage": stage, "config": qlora.NF4 | keys}
            with counting_tiles() as tiled, start_engine(model, sgd(model.parameters()), **layout) as engine:
                histories.append(history_of(engine, [engine.train_step(*share(b, engine)) for b in qlora.BATCHES]))
            assert bool(tiled) == bool(keys)
        assert_same_history(*histories)


@pytest.mark.full
def test_tiles_with_adapters_on_experts_and_on_quantized_weights(tmp_path):
    run_ranks(2, train_adapters, [qlora.saved(tmp_path / family, family) for family in ("ragged", "mixtral")])


class Mlp(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(6, 8), nn.Linear(8, 6), between
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.down(self.between(self, self.up(x)))


OUTSIDE, COLLECTED = torch.ones((), requires_grad=True), []
INDEPENDENT = {
    "gelu": lambda _, h: F.gelu(h, approximate="tanh"),
    "gated": lambda _, h: torch.cat([F.silu(h[..., :4]) * h.chunk(2, -1)[1]] * 2, -1),
    "norms": lambda _, h: F.layer_norm(h, (8,)) * h.float().pow(2).mean(-1, keepdim=True).rsqrt(),
    "dropout": lambda _, h: F.dropout(h.relu_(), 0.5).softmax(-1),
    "flattened": lambda m, h: (h.view(-1, 8) + m.total).view(h.shape),
}
MIXING = {
    "cumsum": lambda _, h: h.cumsum(1),
    "shift": lambda _, h: h + F.pad(h, (0, 0, 1, -1)),
    "roll": lambda _, h: h.roll(1, 1),
    "mean": lambda _, h: h - h.mean(1, keepdim=True),
    "softmax": lambda _, h: h.softmax(1),
    "across samples": lambda _, h: h.softmax(0),
    "one scale": lambda _, h: h / h.abs().amax(),
    "norm over positions": lambda _, h: F.layer_norm(h, h.shape[1:]),
    "attention": lambda _, h: h @ h.mT @ h,
    "convolution": lambda _, h: F.avg_pool1d(h.mT, 3, 1, 1).mT,
    "position": lambda _, h: h + torch.arange(h.shape[1], device=h.device)[:, None],
    "length": lambda _, h: h / h.shape[1],
    "scrambled": lambda _, h: h.view(len(h), 8, -1).mT,
    "values": lambda _, h: h if h.sum() > 0 else -h,
    "buffer": lambda m, h: h + m.total.add_(1),
    "attribute": lambda m, h: setattr(m, "last", h) or h,
    "global": lambda _, h: COLLECTED.append(h) or h,
    "other weight": lambda _, h: h * OUTSIDE,
}


@pytest.mark.parametrize("name", INDEPENDENT | MIXING)
def test_only_layers_that_keep_positions_apart_are_shown_to(name):
    layer = Mlp((INDEPENDENT | MIXING)[name])
    reason = why_not_positionwise(layer, torch.ones(2, 5, 6), {})
    assert (reason is None) == (name in INDEPENDENT), reason
    assert not layer.total.any() and not hasattr(layer, "last")


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.mlp = Mlp(between)

    def forward(self, x):
        return x + self.mlp(x)


def test_a_layer_that_mixes_positions_or_has_a_hook_runs_whole_with_a_warning():
    x, seen = torch.randn(2, 9, 6), []
    hooked = nn.Sequential(Block(INDEPENDENT["gelu"]), Block(INDEPENDENT["gelu"]))
    for block in hooked:
        block.mlp.up.register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    for model, reason in ((nn.Sequential(*(Block(MIXING["cumsum"]) for _ in "ab")), "cumsum"), (hooked, "hook")):
        expected = F.mse_loss(model(x), x).item()
        engine = phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu", **TILED}, loss_fn=F.mse_loss)
        with engine, pytest.warns(PhalanxWarning, match=f"Mlp does not run in tiles.*{reason}"):
            assert_close(engine.train_step(x, x).loss, expected)
    assert set(seen) == {(2, 9)}


def test_a_pipeline_refuses_tiles_without_recomputation():
    model = BUILDS["llama"]()
    with pytest.raises(ConfigError, match=r"mlp_tile_size.*activation_checkpointing"):
        phalanx.Engine(model, sgd(model.parameters()), {"mlp_tile_size": 4, **PIPELINE})


@pytest.mark.parametrize("seed", range(5))
def test_any_tiles_give_the_gradients_of_the_same_dropout_masks_and_their_gradients(seed):
    rng, layer = random.Random(seed), Mlp(INDEPENDENT["dropout"]).double()
    sizes = [rng.randint(1, 5) for _ in range(rng.randint(2, 5))]
    x = torch.randn(2, sum(sizes), 6, dtype=torch.float64, requires_grad=True)

    def derivatives(run):
        torch.manual_seed(seed)
        first = torch.autograd.grad(run().square().sum(), [x, *layer.parameters()], create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), layer.up.weight), torch.rand(())

    tiled = derivatives(lambda: run_in_tiles(layer, lambda _, tile: layer(tile), [x], sizes))
    assert_close(tiled, derivatives(lambda: torch.cat([layer(tile) for tile in x.split(sizes, 1)], 1)))


def test_many_tiles_cost_a_bf16_gradient_no_precision():
    torch.manual_seed(0)
    layer, x = Mlp(INDEPENDENT["gelu"]).bfloat16(), torch.rand(1024, 6).bfloat16()
    exact = copy.deepcopy(layer).float()
    exact(x.float()).sum().backward()
    run_in_tiles(layer, lambda _, tile: layer(tile), [x], [2] * 512).sum().backward()
    torch.testing.assert_close(layer.down.bias.grad.float(), exact.down.bias.grad, rtol=0, atol=0)
    torch.testing.assert_close(layer.down.weight.grad.float(), exact.down.weight.grad, rtol=0.01, atol=0.5)


def test_a_recomputed_block_runs_its_tiles_twice_and_not_three_times():
    calls = []
    between = partial(lambda _, h: calls.append(h.is_meta) or h.relu())
    model, x = nn.Sequential(Block(between), Block(between)), torch.randn(1, 8, 6)
    with phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu", **TILED}, loss_fn=F.mse_loss) as engine:
        engine.train_step(x, x)
    assert calls.count(False) == 2 * 2 * 2  # blocks, tiles and runs
