"""Under bf16 a floating input keeps its precision until it meets a weight."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from phalanx.compat import deepspeed
from support.models import CASES, Case, llama
from support.parity import engine_for, share
from support.ranks import run_ranks

BF16 = {"precision": "bf16"}
TIMESTEPS = torch.tensor([998.4, 937.5, 833.3, 625.9])


def assert_near(actual, expected):
    """A rounded timestep is ten times as far off."""
    assert (actual.float() - expected).norm() < 0.02 * expected.norm()


class Block(nn.Module):
    """It uses its weight without a layer, and mixes the wide stream with narrow activations in calls of all kinds."""

    def __init__(self):
        super().__init__()
        self.weight, self.gain, self.time = (
            nn.Parameter(torch.randn(8, 8) / 4),
            nn.Parameter(torch.ones(8)),
            nn.Linear(64, 8),
        )

    def forward(self, x, timestep):
        angles = timestep[:, None] * 1e4 ** (-torch.arange(32, device=x.device) / 32)
        hidden = F.layer_norm(x, (8,), self.gain) @ self.weight.T / 8 + self.time(
            torch.cat([angles.sin(), angles.cos()], 1)
        )
        attended = F.scaled_dot_product_attention(hidden[:, None], x[:, None], hidden[:, None])[:, 0]
        return x + torch.zeros_like(x).index_add_(1, torch.arange(8, device=x.device), attended)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, timestep):
        for block in self.blocks:
            x = block(x, timestep)
        return x


def denoiser_batch(samples, generator):
    x, target = torch.randn(2, samples, 8, generator=generator)
    return {"x": x / 10, "timestep": TIMESTEPS}, target


DENOISER = Case(Denoiser, denoiser_batch, F.mse_loss)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train_denoiser(layouts, device="cpu"):
    plain, batch = DENOISER.model(), DENOISER.batches([4])[0]
    DENOISER.loss(plain, *batch).backward()
    for stage, config in layouts:
        descend = lambda parameters: torch.optim.SGD(parameters, lr=1.0)  # noqa: E731
        config = {**BF16, **config, "device": device}
        with engine_for(DENOISER, descend, stage=stage, transport="torch", config=config) as engine:
            inputs, target = share(batch, engine)
            assert_near(engine.predict(inputs).cpu(), plain(**inputs))
            engine.train_step(inputs, target)
            change = flat(plain.parameters()) - flat(engine.full_state_dict().values())
        assert_near(change, flat(parameter.grad for parameter in plain.parameters()))


def test_a_timestep_is_not_rounded_under_any_layout():
    recomputed, staged = {"activation_checkpointing": True}, {"pipeline": {"size": 2}}
    run_ranks(2, train_denoiser, [(0, {}), (2, recomputed), (3, recomputed), (1, staged), (0, staged | recomputed)])


@pytest.mark.gpu
def test_a_timestep_is_not_rounded_on_a_gpu():
    run_ranks(1, train_on_one_gpu)


def train_on_one_gpu():
    plain, (inputs, target) = DENOISER.model(), DENOISER.batches([4])[0]
    with engine_for(DENOISER, stage=3, config={**BF16, "device": "cuda", "activation_checkpointing": True}) as engine:
        assert_near(engine.predict(inputs).cpu(), plain(**inputs))
        assert engine.train_step(inputs, target).loss == pytest.approx(F.mse_loss(plain(**inputs), target).item(), 0.01)


def train_compiled():
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        train_denoiser([(0, {"compile": True}), (3, {"compile": True, "activation_checkpointing": True})])
        plain, (x, _) = CASES["mlp"].model().layers, CASES["mlp"].batches([4])[0]
        with engine_for(Case(lambda: CASES["mlp"].build().layers, None), config={**BF16, "compile": True}) as engine:
            assert_near(engine.predict(x), plain(x))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]  # torch's own layers are compiled all the same


def test_a_timestep_is_not_rounded_in_a_compiled_block():
    run_ranks(1, train_compiled)


def deepspeed_forward():
    model, (inputs, _) = DENOISER.model(), DENOISER.batches([4])[0]
    expected = model(**inputs)
    config = {"train_batch_size": 4, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    engine = deepspeed.initialize(model=model, config=config)[0]
    assert_near(engine(inputs["x"], inputs["timestep"]).cpu(), expected)
    engine.destroy()


def test_the_deepspeed_engine_does_not_round_a_timestep():
    run_ranks(1, deepspeed_forward)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = nn.BatchNorm1d(3), nn.Parameter(torch.zeros(3, 1))
        self.scripted = torch.jit.script(nn.Linear(3, 3))

    def forward(self, x, target):
        hidden = checkpoint(lambda x: (x @ self.weight).tanh(), x, use_reentrant=False)
        return F.smooth_l1_loss(hidden + 0 * self.scripted(self.norm(x))[:, :1], target)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_a_target_among_the_inputs_is_not_rounded(dtype):
    with engine_for(Case(Regressor, None), config=BF16) as engine:
        assert engine.train_step((torch.ones(2, 3, dtype=dtype), torch.full((2, 1), 1001, dtype=dtype))).loss == 1000.5
        torch.testing.assert_close(engine.model.norm.running_mean, torch.full((3,), 0.1))


def whisper():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_mel_bins": 4, "max_source_positions": 3}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(vocab_size=9, **sizes, **tokens))


@pytest.mark.parametrize(("build", "key"), [(whisper, "input_features"), (llama, "inputs_embeds")])
def test_transformers_models_take_fp32_inputs(build, key):
    case = Case(build, None)
    plain = case.model()
    shape = (2, 4, 6) if build is whisper else (2, 4, plain.config.hidden_size)
    batch = {key: torch.randn(shape), "labels": torch.randint(1, 9, (2, 4))}
    with engine_for(case, stage=3, config={**BF16, "activation_checkpointing": True}) as engine:
        assert engine.train_step(batch).loss == pytest.approx(plain(**batch).loss.item(), rel=0.01)
