"""No mode of the engine's sees the torch calls inside a block, unless the result depends on it."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional

from phalanx.model.patching import Order, wrap_method
from phalanx.runtime.torch_private import function_mode_stack
from support.models import CASES
from support.parity import History, assert_same_history, history_of, plain_update, sgd, share, start_engine
from support.ranks import run_ranks

SETTINGS = {}  # global, so that no attribute of the model shows a change
SIDE_CHANNEL = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x, mask):
        SETTINGS["modes"].append(len(function_mode_stack()))
        x = x + self.layer(x).tanh()
        if not SETTINGS["penalty"]:
            return x
        energy = x.square().sum(1)
        penalty = 0.01 * energy.sum() if SETTINGS["penalty"] == "sum" else (energy * mask).sum() / mask.sum()
        if SETTINGS["route"] == "returned":
            return x, penalty
        SIDE_CHANNEL.append(penalty)
        return x


class Net(nn.Module):
    """It computes its own loss, so the engine traces its forward pass."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, mask, labels):
        penalties = []
        for block in self.blocks:
            x = block(x, mask)
            if isinstance(x, tuple):
                x, penalty = x
                penalties.append(penalty)
        penalties += [SIDE_CHANNEL.pop() for _ in range(len(SIDE_CHANNEL))]
        return functional.cross_entropy(x, labels) + 0.1 * sum(penalties)


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    x, labels = torch.randn(8, 6, generator=generator), torch.randint(6, (8,), generator=generator)
    return {"x": x, "mask": torch.tensor([1.0, 1, 1, 0, 0, 1, 1, 1]), "labels": labels}


def new_net():
    torch.manual_seed(0)
    return Net()


def train_with_a_late_penalty(kind, route, stage):
    """Returns how many modes were on in the blocks of each step."""
    penalties, modes = [None, None, None, kind, kind], []
    SETTINGS.update(route=route, modes=[])
    model, expected = new_net(), History()
    optimizer = sgd(model.parameters())
    for step, SETTINGS["penalty"] in enumerate(penalties):
        (loss := model(**batch_of(step))).backward()
        plain_update(model, optimizer, expected, loss)
    with start_engine(model := new_net(), sgd(model.parameters()), stage=stage, config={"precision": "fp32"}) as engine:
        results = []
        for step, SETTINGS["penalty"] in enumerate(penalties):
            SETTINGS["modes"] = []
            results.append(engine.train_step(share(batch_of(step), engine)))
            modes.append(set(SETTINGS["modes"]))
        assert_same_history(history_of(engine, results), expected, f"{kind}, {route}")
    return modes


def check_late_penalties():
    for stage, (kind, route) in zip((0, 3, 3, 0), product(("sum", "masked mean"), ("returned", "global")), strict=True):
        modes = train_with_a_late_penalty(kind, route, stage)
        assert modes[1] == modes[2] == {0} and 0 not in modes[4], modes


def test_a_block_that_begins_to_add_to_the_loss_is_traced_again_in_the_same_step():
    run_ranks(2, check_late_penalties)


class Counting(Net):
    calls = 0

    def forward(self, x, mask, labels):
        self.calls += 1
        return super().forward(x, mask, labels)


def test_the_users_blocks_stay_traced_in_a_model_that_cannot_run_twice():
    SETTINGS.update(penalty=None, modes=[])
    with start_engine(model := Counting(), sgd(model.parameters())) as engine:
        for step in range(3):
            engine.train_step(batch_of(step))
    assert set(SETTINGS["modes"]) == {1} and model.calls == 3


def modes_in_blocks(engine, blocks, step):
    seen = []

    def note(forward, *args, **kwargs):
        seen.append(len(function_mode_stack()))
        return forward(*args, **kwargs)

    for block in blocks:
        wrap_method(block, "forward", note, engine._undo, Order.KERNEL, role="optional")
    for _ in range(3):
        seen.clear()
        step()
    return seen


def check_llama(config):
    model, [(inputs, _)] = CASES["llama"].model(), CASES["llama"].batches([4])
    with start_engine(model, sgd(model.parameters()), config={"precision": "fp32", **config}) as engine:
        assert set(modes_in_blocks(engine, model.model.layers, lambda: engine.train_step(inputs))) == {0}


@pytest.mark.parametrize(
    ("ranks", "config"),
    [(1, {"activation_checkpointing": True}), (2, {"pipeline": {"size": 2, "split": ["model.layers.2"]}})],
    ids=["1", "2"],
)
def test_a_language_models_blocks_run_without_modes(ranks, config):
    run_ranks(ranks, check_llama, config)


class Timed(nn.Module):
    """Its fp32 timestep reaches one block as an argument, one through an attribute, and one not at all."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Shifted() for _ in range(3))

    def forward(self, x, time):
        self.blocks[1].shift = time
        x = self.blocks[0](x.bfloat16(), time).bfloat16()
        return self.blocks[2](self.blocks[1](x).bfloat16())


class Shifted(nn.Module):
    shift = 0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x, shift=None):
        return (x + (self.shift if shift is None else shift)) @ self.weight


def test_casts_for_wide_inputs_stay_on_only_in_the_blocks_that_meet_one():
    batch = {"x": torch.randn(3, 4), "time": torch.rand(3, 1)}, torch.randn(3, 4)
    options = {"config": {"precision": "bf16"}, "loss_fn": functional.mse_loss}
    with start_engine(model := Timed(), sgd(model.parameters()), **options) as engine:
        assert modes_in_blocks(engine, model.blocks, lambda: engine.train_step(*batch)) == [1, 1, 0]
