"""What a script reads or passes under context parallelism has the shape that it has in one process."""

from functools import partial

import peft
import pytest
import torch
from cut_models import CASES, Block, Homemade, bare_batch, causal, flat_loss, layout, shifted_loss, targeted_batch
from torch import nn

import phalanx
from support.mixtures import mixture
from support.models import VOCABULARY, Case, token_batch
from support.parity import assert_close, check_parity, engine_for, sgd, start_engine
from support.ranks import run_ranks


def router_z_loss(output, labels):
    z_loss = sum(logits.logsumexp(-1).square().mean() for logits in output.router_logits)
    return shifted_loss(output, labels) + 0.1 * z_loss + 0.5 * output.aux_loss


def router_logits_cover_all_tokens():
    case = Case(partial(mixture, output_router_logits=True), targeted_batch, router_z_loss)
    check_parity(case, [layout(), layout(stage=3, micro_batch_size=1)], rows=(3, 2))
    [(inputs, _)] = case.batches([3])
    with engine_for(case, **layout()) as engine:
        assert "ZeRO-0 on 2 ranks" in repr(engine)
        assert "cut over 2 context ranks" in repr(engine)
        assert_close(engine.predict(inputs).router_logits, case.model()(**inputs).router_logits)


class Conditioned(Block):
    def forward(self, x, style, prompt):
        return super().forward(x + style[:, None] + prompt.mean(1, keepdim=True))


class WithPrompt(Homemade):
    """Its blocks get a vector of 12 numbers for each sample, and a second sequence of 6 tokens."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Conditioned(2), Conditioned(2)])

    def forward(self, ids):
        x = self.tokens(ids)
        style, prompt = x[:, 0], self.positions.weight[:6].repeat(len(x), 1, 1)
        for block in self.blocks:
            x = block(x, style, prompt)
        return self.head(x)


def a_size_that_equals_the_length_by_chance_is_not_cut():
    lengths = {4: 15, 3: 6, 2: 12}

    def batch(samples, generator):
        ids = torch.randint(VOCABULARY, (samples, lengths[samples]), generator=generator)
        return ids, ids

    check_parity(Case(WithPrompt, batch, flat_loss), [layout()], rows=tuple(lengths))


def prompt_tuned():
    """peft keeps the embedding under a second name."""
    return peft.get_peft_model(causal("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def sequential():
    """Its embedding and its head are among its blocks, and one block runs twice."""
    block = Block(2)
    return nn.Sequential(nn.Embedding(VOCABULARY, 12), block, Block(3), block, nn.Linear(12, VOCABULARY))


def a_layer_is_cut_once():
    check_parity(Case(prompt_tuned, token_batch), [layout()], rows=(2, 2))
    check_parity(Case(sequential, bare_batch, flat_loss), [layout()], rows=(2, 2))


def the_check_passes_on_another_refusal():
    model, [(inputs, _)] = causal("llama"), CASES["packed"].batches([2])
    del inputs["use_cache"]
    engine = start_engine(model, sgd(model.parameters()), **layout())
    with pytest.raises(phalanx.UsageError, match="position_ids restart") as refusal, engine:
        engine.train_step(inputs)
    assert "cannot be checked" not in str(refusal.value)


def whole_shapes():
    router_logits_cover_all_tokens()
    a_size_that_equals_the_length_by_chance_is_not_cut()
    a_layer_is_cut_once()
    the_check_passes_on_another_refusal()


def test_outputs_and_arguments_have_their_whole_shapes():
    run_ranks(2, whole_shapes)
