"""A layer that mixes tokens in an unknown way is refused under `context.size`, and a sound model is not."""

import os
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from cut_models import causal, layout
from torch import nn

import phalanx
from phalanx.parallel.context import check, stand_ins
from phalanx.parallel.context.trial import Run
from support.models import VOCABULARY, Case
from support.parity import check_parity, sgd, start_engine
from support.ranks import run_ranks

WIDTH = 8


class Layer(nn.Module):
    """Computes `function(self, x)`. All its weights are zero, so the real model shows nothing of it at first."""

    def __init__(self, function):
        super().__init__()
        self.function, self.out, self.table = function, nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.zeros(99, WIDTH))
        self.conv, self.rnn = nn.Conv1d(WIDTH, WIDTH, 3, padding=2), nn.GRU(WIDTH, WIDTH, batch_first=True)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x):
        return self.out(self.function(self, x))


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(WIDTH), Layer(function)

    def forward(self, x):
        return x + self.layer(self.norm(x))


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(lambda _, x: x.tanh()), Block(function))

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids)))


def loss_fn(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def places(x):
    return torch.arange(x.shape[1], device=x.device)[:, None]


def attention(_, x):
    hidden = places(x) < places(x).T
    return (x @ x.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ x


def with_capacity(layer, x):
    """Each of two experts takes only so many tokens."""
    is_first = (x @ layer.table[0] > 0).float()
    return x * (is_first.cumsum(1) <= x.shape[1] // 4)[..., None]


def with_balance_loss(layer, x):
    layer.aux_loss = x.softmax(-1).mean((0, 1)).square().sum()
    return x


def noisy(layer, x):
    keeps = torch.empty_like(x).exponential_() if layer.training else 1
    return F.dropout(x, 0.3, layer.training) * keeps + torch.randn_like(x)


MIXING = {
    "attention": attention,
    "convolution": lambda layer, x: layer.conv(x.mT)[..., : x.shape[1]].mT,
    "recurrence": lambda layer, x: layer.rnn(x)[0],
    "shift": lambda _, x: F.pad(x, (0, 0, 1, -1)),
    "distant shift": lambda _, x: x + F.pad(x, (0, 0, 35, 0))[:, : x.shape[1]],
    "faint mean": lambda _, x: x + 0.003 * x.mean(1, keepdim=True),
    "fourier": lambda _, x: torch.fft.fft(x, dim=1).real,
    "pooling": lambda _, x: F.avg_pool1d(x.mT, 4, ceil_mode=True).repeat_interleave(4, 2)[..., : x.shape[1]].mT,
    "learned places": lambda layer, x: x + layer.table[: x.shape[1]],
    "sinusoids": lambda _, x: x + places(x).sin(),
    "length": lambda _, x: x / x.shape[1] ** 0.5,
    "threshold": lambda _, x: x * (2 if x.shape[1] >= 40 else 1),
    "only in training": lambda layer, x: F.dropout(x - x.mean(1, keepdim=True), 0.1) if layer.training else x,
    "capacity": with_capacity,
    "balance loss": with_balance_loss,
    "fixed length": lambda layer, x: x + layer.table[:40],
    "error on one rank": lambda _, x: x if x.shape[1] != 20 or dist.get_rank() else x.view(7, -1),
}
SOUND = {
    "noise": noisy,
    "sorted tokens": lambda _, x: x[:, places(x)[:, 0].flip(0)].exp().flip(1),
    "routing": lambda layer, x: layer.table[(x @ layer.table[:5].T).topk(2).indices].sum(2) * x,
    "16 bits": lambda _, x: (x.bfloat16() * 3).to(x.dtype),
}


def step(function, length=40, call="train_step", rows=2, **options):
    """Returns the refusal, or None. The batch is one token over and over, which shows no mixing."""
    model, ids = Model(function), torch.zeros(rows, length, dtype=torch.long)
    with start_engine(model, sgd(model.parameters()), loss_fn=loss_fn, **layout(**options)) as engine:
        ids = ids.tensor_split(engine.data_size)[engine.data_rank]
        calls = {
            "train_step": partial(engine.train_step, ids, ids),
            "eval_step": partial(engine.eval_step, ids, ids),
            "manual": partial(engine, ids),
            "model": partial(model, ids),
            "blocks": lambda: model.blocks(model.tokens(ids)),
        }
        try:
            calls[call]()
        except phalanx.UsageError as error:
            return str(error)
    return None


def refusals():
    return {name: step(function) for name, function in (MIXING | SOUND).items()}


def test_unknown_layers_are_named_although_their_weights_and_the_batch_hide_them():
    first, second = run_ranks(2, refusals)
    assert first == second
    assert [name for name, words in first.items() if words is None] == list(SOUND)
    for name in MIXING:
        assert re.search(
            r"context\.size: blocks\.1\.layer(\.conv|\.rnn)? \(\w+\) (mixes tokens|needs whole)", first[name]
        )


def in_every_call():
    return [step(attention, call=call, stage=3) for call in ("eval_step", "manual", "model", "blocks")]


def test_every_way_to_call_the_model_is_checked():
    for words in run_ranks(2, in_every_call)[0]:
        assert "blocks.1.layer (Layer) mixes tokens" in words


def in_other_layouts():
    """One sample leaves a context group without any."""
    return [step(attention, rows=1, stage=3, transport="strict"), step(attention, pipeline={"size": 2})]


@pytest.mark.slow
def test_all_ranks_refuse_under_zero_3_and_in_a_pipeline():
    for found in run_ranks(4, in_other_layouts):
        assert all("blocks.1.layer (Layer) mixes tokens" in words for words in found)


def growing():
    model, runs = Model(MIXING["threshold"]), []
    with (
        start_engine(model, sgd(model.parameters()), loss_fn=loss_fn, **layout()) as engine,
        mock.patch.object(Run, "call", autospec=True, side_effect=Run.call) as call,
    ):
        for length in (30, 30, 28, 39):
            engine.train_step(*[torch.ones(1, length, dtype=torch.long)] * 2)
            runs.append(call.call_count)
        with pytest.raises(phalanx.UsageError, match=r"blocks\.1\.layer"):
            engine.train_step(*[torch.ones(1, 40, dtype=torch.long)] * 2)
    assert runs == [6, 6, 6, 9]
    with mock.patch.object(check, "_MOST_TOKENS", 32):
        late = lambda _, x: x * (1 + places(x) // 36).float()  # noqa: E731
        assert step(late, 32) is None
        assert "blocks.1.layer (Layer) numbers its tokens by itself" in step(late, 40)
        assert step(SOUND["sorted tokens"], 40) is None


def test_it_runs_again_only_for_a_longer_sequence_and_is_wary_beyond_its_limit():
    run_ranks(2, growing)


def deep_mixture():
    """Rounding grows with the depth, and among many tokens it changes some router's choice."""
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 8, "head_dim": 8}
    model, ids = causal("qwen3_moe", 2, 2, num_hidden_layers=48, **experts), torch.ones(1, 1000, dtype=torch.long)
    with start_engine(model, unit=None, **layout()) as engine:
        engine.predict({"input_ids": ids})
        model.model.layers[45].mlp.register_forward_hook(lambda _, args, out: out + 0.1 * args[0].roll(1, 1))
        with pytest.raises(phalanx.UsageError, match=r"model\.layers\.45"):
            engine.predict({"input_ids": ids[:, :12]})


@pytest.mark.full
def test_a_deep_mixture_passes_and_a_fault_in_a_late_block_does_not():
    run_ranks(2, deep_mixture)


def in_bf16():
    options = layout(stage=3)
    options["config"]["precision"] = "bf16"
    ids = torch.ones(2, 40, dtype=torch.long)
    for function in (SOUND["routing"], MIXING["faint mean"]):
        model = Model(function)
        with start_engine(model, sgd(model.parameters()), loss_fn=loss_fn, **options) as engine:
            try:
                engine.train_step(ids, ids)
            except phalanx.UsageError:
                return function is MIXING["faint mean"]
    return False


def test_it_finds_what_bf16_would_round_away():
    assert run_ranks(2, in_bf16) == [True, True]


class Counting(Model):
    def __init__(self):
        super().__init__(lambda _, x: x)
        self.register_buffer("tokens_seen", torch.zeros(()))
        self.calls = 0

    def forward(self, ids):
        self.calls += 1
        self.tokens_seen += ids.numel()
        return super().forward(ids) / self.calls


def counting():
    def batch(samples, generator):
        return tuple(torch.randint(VOCABULARY, (2, samples, 30), generator=generator))

    check_parity(Case(Counting, batch, loss_fn), [layout()], rows=(2, 3))


def test_it_leaves_no_trace_in_the_model():
    run_ranks(2, counting)


def under_trainer(folder):
    from phalanx.integrations.transformers import with_engine

    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    model = causal("llama")
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0].cumsum(1))
    data = [{"input_ids": list(range(1, 13)), "labels": list(range(1, 13))}] * 2
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], save_strategy="no", max_steps=1)
    trainer = with_engine(transformers.Trainer, {"context": {"size": dist.get_world_size()}, "precision": "fp32"})
    with pytest.raises(phalanx.UsageError, match=r"context\.size: model\.layers\.1 \(LlamaDecoderLayer\) mixes"):
        trainer(model=model, args=arguments, train_dataset=data).train()


@pytest.mark.slow
def test_a_trainers_model_is_checked(tmp_path):
    run_ranks(2, under_trainer, str(tmp_path))


def test_the_stand_ins_of_a_70b_model_take_little_memory():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes))
    with stand_ins.stand_in_weights(model, {}, torch.device("cpu"), torch.float32, 0):
        storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
        with stand_ins.StandInArithmetic(fixes_choices=False):
            output = model.layers[0].mlp(torch.randn(1, 4, 8192))
    assert sum(storages.values()) < 2**27
    assert 0.05 < output.std() < 5
    assert all(parameter.is_meta for parameter in model.parameters())
