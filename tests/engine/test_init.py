"""A model on the meta device starts from `init`, with the weights of `model.apply(init)` in one process."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import phalanx
from phalanx.errors import PhalanxWarning
from support.parity import STAGES, start_engine
from support.pretrained import MODELS, assert_same_bits, meta_engine, on_meta, scrambled
from support.ranks import run_ranks


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.rnn = nn.Embedding(11, 5, padding_idx=2), nn.BatchNorm1d(5), nn.GRU(5, 3)
        self.inner, self.head = nn.Linear(5, 7), nn.Linear(5, 11)
        self.head.weight = self.table.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("order", torch.arange(4), persistent=False)


def reset(module):
    """Writes in each way that scripts do, and the parent changes what its child has set."""
    if isinstance(module, Plain):
        module.gain.data = torch.rand(())
        module.inner.weight.data.mul_(module.norm.weight.sum())
        nn.init.trunc_normal_(module.inner.bias)
        nn.init.orthogonal_(module.rnn.weight_hh_l0)
        module.order = torch.randperm(4)
    else:
        module.reset_parameters()


def start_on_each(layouts, names):
    for name in names:
        build = MODELS.get(name, Plain)
        expected = build()
        torch.manual_seed(0)
        with torch.no_grad():
            expected.apply(getattr(expected, "_init_weights", reset))
        next_number = torch.rand(())
        for layout in layouts:
            model = on_meta(build)
            torch.manual_seed(dist.get_rank())
            with start_engine(model, init=getattr(model, "_init_weights", reset), **layout) as engine:
                assert engine.rank or torch.rand(()) == next_number
                assert_same_bits(engine.full_state_dict(), expected.state_dict())
                assert_same_bits(model.named_buffers(), expected.named_buffers())


def test_every_layout_starts_from_the_weights_of_one_process():
    layouts = [{"stage": 0}, {"stage": 3}, {"stage": 3, "config": {"data_size": 2}}]
    run_ranks(3, start_on_each, layouts, ["plain", "gpt2", "llama"])


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_model_starts_from_the_weights_of_one_process(size):
    run_ranks(size, start_on_each, [{"stage": stage} for stage in STAGES], ["plain", *MODELS], limit=170)


def replace_weight(module):
    reset(module)
    if isinstance(module, nn.GRU):
        module.bias_hh_l0 = nn.Parameter(torch.zeros(9))


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda module: isinstance(module, Plain) or reset(module), "left gain and 1 more without values"),
        (lambda module: isinstance(module, nn.BatchNorm1d) or reset(module), "left norm.weight and 5 more"),
        (lambda module: module.reset_parameters(), "the model could not be initialised .AttributeError"),
        (replace_weight, "replaced parameter rnn.bias_hh_l0"),
    ],
)
def test_an_init_that_falls_short_is_refused_and_leaves_the_model_as_it_was(init, message):
    model = on_meta(Plain)
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(phalanx.UsageError, match=message):
        start_engine(model, init=init)
    assert all(a is b and a.is_meta for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    start_engine(model, init=reset).close()


def test_init_is_refused_for_a_model_that_has_values():
    with pytest.raises(phalanx.UsageError, match=r"model\.apply\(init\)"):
        start_engine(Plain(), init=reset)


def test_a_plain_model_loads_its_export_and_init_sets_only_the_rest(tmp_path):
    with start_engine(source := scrambled(Plain)) as engine:
        engine.export(tmp_path)
    with pytest.raises(phalanx.UsageError, match="has no values for order"):
        meta_engine(Plain, weights=tmp_path)
    with meta_engine(Plain, weights=tmp_path, init=reset) as engine:
        assert_same_bits(engine.full_state_dict(), source.state_dict())
        assert sorted(engine.model.order.tolist()) == [0, 1, 2, 3]


class Scaled(nn.Linear):
    """`scale` is extra state, and `mask` is nothing that a module knows of."""

    def __init__(self):
        super().__init__(2, 2)
        self.scale, self.mask = 1.0, torch.ones(2)

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = state.item()


def test_extra_state_is_loaded_and_a_loose_tensor_is_reported(tmp_path):
    (source := Scaled()).scale = 2.5
    with start_engine(source) as engine:
        engine.export(tmp_path)
    with pytest.warns(PhalanxWarning, match="mask stayed on the meta device"):
        engine = meta_engine(Scaled, weights=tmp_path)
    with engine:
        with pytest.raises(phalanx.UsageError, match="mask was made on the meta device"):
            torch.ones(1, 1) @ engine.model.mask.reshape(1, -1)
        assert_same_bits(engine.full_state_dict(), source.state_dict())


WITHOUT_HUGGING_FACE = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "peft", "huggingface_hub", "datasets"]))
import phalanx, torch
first, second = (torch.nn.Linear(3, 2, device="meta") for _ in range(2))
with phalanx.Engine(first, init=torch.nn.Linear.reset_parameters) as engine:
    engine.export(sys.argv[1])
phalanx.Engine(second, weights=sys.argv[1]).close()
print(torch.equal(first.weight, second.weight))
"""


def test_a_plain_model_needs_no_hugging_face_library(tmp_path):
    ended = subprocess.run([sys.executable, "-c", WITHOUT_HUGGING_FACE, tmp_path], capture_output=True, text=True)
    assert ended.stdout == "True\n", ended.stderr
