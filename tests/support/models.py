"""Small models, each with seeded batches and the plain-PyTorch loss of a whole batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 37


@dataclass(frozen=True)
class Case:
    build: Callable  # () -> model
    batch: Callable  # (batch_size, generator) -> (inputs, target)
    loss_fn: Callable | None = None

    def model(self, seed=0):
        torch.manual_seed(seed)
        return self.build().train()

    def batches(self, sizes):
        return [self.batch(size, torch.Generator().manual_seed(step)) for step, size in enumerate(sizes)]

    def loss(self, model, inputs, target):
        output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
        return output.loss if self.loss_fn is None else self.loss_fn(output, target)


class Mlp(nn.Module):
    """An MLP with sizes that shard unevenly, a matrix with fewer rows than there are ranks, and a scalar weight."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 29), nn.Tanh(), nn.Linear(29, 2), nn.Linear(2, 5)
        )
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.layers(x) * self.gain


def mlp_batch(batch_size, generator):
    return torch.randn(batch_size, 7, generator=generator), torch.randn(batch_size, 5, generator=generator)


class Routed(nn.Module):
    """Runs the experts that `route` names. All have one shape, so only its value reveals a misplaced gradient."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))

    def forward(self, x, route):
        for index in map(int, route):
            x = torch.tanh(self.experts[index](x))
        return x


ROUTED = Case(Routed, None, F.mse_loss)


def convnet(norm=lambda channels: nn.GroupNorm(1, channels)):
    return nn.Sequential(
        nn.Conv2d(3, 2, 3, padding=1, bias=False),
        norm(2),
        nn.GELU(),
        nn.Conv2d(2, 11, 3, stride=2, bias=False),
        norm(11),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(11, 5),
    )


def image_batch(batch_size, generator):
    return torch.randn(batch_size, 3, 9, 9, generator=generator), torch.randint(5, (batch_size,), generator=generator)


def llama(**overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=24, intermediate_size=43, num_attention_heads=3, num_key_value_heads=1)
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": VOCABULARY, "num_hidden_layers": 3, **sizes, **overrides}))


def gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, n_positions=31, n_embd=18, n_layer=3, n_head=3, **dropouts)
    )


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = dict(hidden_size=18, intermediate_size=35, num_hidden_layers=2, num_attention_heads=3)
    dropouts = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, max_position_embeddings=19, **sizes, **dropouts))


def token_batch(batch_size, generator):
    """Returns sequences that differ widely in how many tokens are labelled, so a mean of means would be wrong."""
    tokens = torch.randint(1, VOCABULARY, (batch_size, 11), generator=generator)
    ignored = torch.rand(batch_size, 11, generator=generator) < torch.rand(batch_size, 1, generator=generator)
    ignored[:, -1] = False
    return {"input_ids": tokens, "labels": tokens.masked_fill(ignored, -100)}, None


CASES = {
    "mlp": Case(Mlp, mlp_batch, F.mse_loss),
    "convnet": Case(convnet, image_batch, F.cross_entropy),
    "llama": Case(llama, token_batch),
    "gpt2": Case(gpt2, token_batch),
    "bert": Case(bert, token_batch),
}
