"""A script's language model gets the chunked head, and whatever else reads its logits sees the real ones."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from phalanx.parallel import head, lazy_head
from support.gpus import on_gpus
from support.models import VOCABULARY, Case, llama
from support.parity import assert_close, check_parity, engine_for
from support.ranks import run_ranks

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}


def tokens(samples, generator):
    ids = torch.randint(1, VOCABULARY, (samples, 7), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.4, -100)
    labels[1::2] = -100  # so some micro-batches have no label
    labels[0, 1] = 2
    return ids, labels


def with_labels(samples, generator):
    return dict(zip(("input_ids", "labels"), tokens(samples, generator), strict=True)), None


def gemma():
    config = transformers.Gemma2Config(**SIZES, **HEADS, head_dim=8, final_logit_softcapping=1.5)
    return transformers.Gemma2ForCausalLM(config)


def granite():
    return transformers.GraniteForCausalLM(transformers.GraniteConfig(**SIZES, **HEADS, logits_scaling=3.0))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def next_token(logits, labels):
    return functional.cross_entropy(logits[:, :-1].contiguous().view(-1, VOCABULARY), labels[:, 1:].flatten())


def edited(logits, labels):
    shifted = logits[:, 1:]
    logits[..., 0] = -5
    return functional.cross_entropy(shifted.flatten(0, 1), labels[:, 1:].flatten())


def summed(logits, labels):
    return functional.cross_entropy(logits.view(-1, VOCABULARY) / 2, labels.view(-1), reduction="sum") / 8


CHUNKED = {
    "tied": Case(partial(llama, tie_word_embeddings=True, num_hidden_layers=1), with_labels),
    "capped": Case(gemma, with_labels),
    "scaled": Case(granite, with_labels),
    "loss_fn": Case(Plain, tokens, next_token),
    "summed": Case(Plain, tokens, summed),
}
WHOLE = {
    "edited": Case(Plain, tokens, edited),
    "read after the loss": Case(Plain, tokens, lambda z, y: summed(z, y) + z.logsumexp(-1).square().sum() / 99),
    "custom function": Case(Plain, tokens, lambda z, y: next_token(Doubled.apply(z), y)),
}


def in_small_chunks():
    return mock.patch.object(lazy_head, "LEAST_LOGITS", 0), mock.patch.object(head, "CHUNK_LOGITS", VOCABULARY)


def check_all(layouts, device="cpu"):
    least, chunks = in_small_chunks()
    with least, chunks:
        for case in WHOLE.values():
            check_parity(case, layouts, rows=(5, 3), device=device)
        with (
            mock.patch.object(lazy_head.LazyLogits, "_compute_whole", side_effect=AssertionError("whole logits")),
            mock.patch.object(lazy_head, "head_inputs", wraps=head.head_inputs) as chunked,
        ):
            for name, case in CHUNKED.items():
                chunked.reset_mock()
                check_parity(case, layouts, rows=(5, 3), device=device)
                assert chunked.called, name


def test_every_use_of_the_logits_equals_one_process():
    run_ranks(2, check_all, [{"stage": 3, "config": {"micro_batch_size": 1}}, {"stage": 1}])


@pytest.mark.gpu
def test_on_a_gpu():
    on_gpus("nccl", check_all, [{"stage": 3, "transport": "torch", "config": {"micro_batch_size": 2}}], "cuda")


def test_logits_that_a_script_keeps_are_those_from_before_the_update():
    kept = []

    def keeping(logits, labels):
        kept.append(logits)
        return next_token(logits, labels)

    case, (least, _) = Case(Plain, tokens, keeping), in_small_chunks()
    ((ids, labels),) = case.batches([3])
    with least, engine_for(case) as engine:
        engine.train_step(ids, labels)
    assert_close(kept[0].detach(), case.model()(ids).detach())


def test_a_penalty_on_the_gradient_equals_one_process():
    class Penalized(Plain):
        def forward(self, ids, labels):
            hidden = self.table(ids).tanh()
            loss = summed(self.head(hidden), labels)
            return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum() * 9

    class Own(Case):
        def loss(self, model, inputs, target):
            return model(*inputs)

    with in_small_chunks()[0]:
        check_parity(Own(Penalized, lambda *args: (tokens(*args), None)), [{}], rows=(4, 3))


@pytest.mark.slow
def test_a_compiled_loss_equals_one_process():
    with in_small_chunks()[0]:
        compiled = torch.compile(next_token, backend="aot_eager")
        check_parity(Case(Plain, tokens, lambda *args: compiled(*args)), [{}], rows=(4, 3))
