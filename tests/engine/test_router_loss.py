"""A router's balance loss is that of the whole batch, in any layout and with any number of micro-batches."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.mixtral import modeling_mixtral

import phalanx
from phalanx.model.router_loss import RouterFunctions
from support.families import tiny_config
from support.gpus import on_gpus
from support.models import VOCABULARY, Case, token_batch
from support.parity import (
    History,
    assert_close,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    plain_update,
    sgd,
    share,
    train_plain,
)
from support.ranks import run_ranks

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2}
ROUTING = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
ONE_EACH, PIPELINE, TENSOR = {"micro_batch_size": 1}, {"pipeline": {"size": 2}}, {"tensor": {"size": 2}}
EXPERT, CONTEXT = {"expert": {"size": 2}}, {"context": {"size": 2}}


def mixtral(**changes):
    shape = {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **shape, **{**ROUTING, **changes}))


def padded_batch(samples, generator):
    """The last sample has no label, so in a micro-batch of its own it counts only for the router."""
    inputs, _ = token_batch(samples, generator)
    mask = (torch.arange(11) < torch.randint(3, 12, (samples, 1), generator=generator)).long()
    labels = inputs["labels"].masked_fill(mask == 0, -100)
    labels[:, 1], labels[-1] = inputs["input_ids"][:, 1], -100
    return {**inputs, "attention_mask": mask, "labels": labels}, None


def with_target(samples, generator):
    inputs, _ = padded_batch(samples, generator)
    return inputs, inputs.pop("labels")


def own_mean(output, labels):
    return F.cross_entropy(output.logits.flatten(0, 1), labels.flatten()) + 0.7 * output.aux_loss


def own_pair(output, labels):
    total, count = F.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels >= 0).sum()
    return phalanx.Loss(total + 0.7 * output.aux_loss * count, count, {"aux": (output.aux_loss, 1)})


class Twice(nn.Module):
    """Switches the router loss on by itself, and has one for each half of the tokens."""

    def __init__(self):
        super().__init__()
        self.inner = mixtral(output_router_logits=False)

    def forward(self, input_ids, labels):
        first, second = (self.inner(ids, output_router_logits=True) for ids in input_ids.tensor_split(2, 1))
        logits = torch.cat([first.logits, second.logits], 1)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + first.aux_loss + 0.3 * second.aux_loss
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


MIXTRAL, OWN_MEAN = Case(mixtral, padded_batch), Case(mixtral, with_target, own_mean)


def at(stage, **config):
    return {"stage": stage, "config": config}


def test_the_parts_losses_do_not_add_up_to_the_batchs():
    (inputs, _), model = MIXTRAL.batches([4])[0], MIXTRAL.model()
    parts = [model(**{key: value[row : row + 1] for key, value in inputs.items()}).aux_loss for row in range(4)]
    assert sum(parts) / 4 - model(**inputs).aux_loss > 0.01


def test_micro_batches_in_one_process():
    check_parity(MIXTRAL, [at(0), at(0, **ONE_EACH)], rows=(4, 3))


def each_axis():
    layouts = [at(3), at(0, **PIPELINE), at(3, **EXPERT, **ONE_EACH), at(1, **CONTEXT)]
    check_parity(MIXTRAL, [{**each, "transport": "shm"} for each in layouts], rows=(5, 2))


def test_each_axis_on_two_ranks():
    run_ranks(2, each_axis, limit=170)


def other_losses():
    recomputing = at(3, micro_batch_size=3, activation_checkpointing=True)
    check_parity(MIXTRAL, [at(0), recomputing, at(0, **TENSOR, **ONE_EACH)], rows=(5, 2))
    check_parity(OWN_MEAN, [at(3), at(1, **ONE_EACH)], rows=(5, 2))
    check_parity(Case(Twice, token_batch), [at(3), at(0, **ONE_EACH)], rows=(5, 1, 3))

    batches = OWN_MEAN.batches([4, 3])
    first = float(OWN_MEAN.model()(**batches[0][0]).aux_loss.detach())
    for layout in (at(3), at(0, **ONE_EACH)):
        with engine_for(replace(OWN_MEAN, loss_fn=own_pair), **layout) as engine:
            results = [engine.train_step(*share(batch, engine)) for batch in batches]
            assert_same_history(history_of(engine, results), train_plain(OWN_MEAN, batches), str(layout))
            assert_close(results[0].metrics["aux"], first)
    too_short_to_cut()


def too_short_to_cut():
    """A sequence of one token runs whole on both ranks of a context group, and must count once."""
    (inputs, _), model, expected = token_batch(2, torch.Generator().manual_seed(0)), MIXTRAL.model(), History()
    short = {"input_ids": inputs["input_ids"].view(-1, 1), "labels": inputs["labels"].view(-1, 1)}
    first, second = model(**inputs), model(input_ids=short["input_ids"])
    logits = tuple(map(torch.cat, zip(first.router_logits, second.router_logits, strict=True)))
    loss = first.loss + 0.5 * (modeling_mixtral.load_balancing_loss_func(logits, 4, 2) - first.aux_loss)
    loss.backward()
    plain_update(model, sgd(model.parameters()), expected, loss)
    with engine_for(MIXTRAL, config=CONTEXT) as engine:
        result = engine.train_step(micro_batches=[(inputs, None), (short, None)])
        assert_same_history(history_of(engine, [result]), expected)


@pytest.mark.slow
def test_other_losses_on_two_ranks():
    run_ranks(2, other_losses, limit=170)


def manual_loop():
    """The second call of a step has one sample, so two ranks make no such call. Rank 0 also evaluates alone."""
    steps = [MIXTRAL.batches([5, 3])[0], token_batch(1, torch.Generator().manual_seed(9))], MIXTRAL.batches([6])
    model, expected = MIXTRAL.model(), History()
    optimizer = sgd(model.parameters())
    for calls in steps:
        counts = [(inputs["labels"][:, 1:] >= 0).sum() for inputs, _ in calls]
        loss = sum(model(**inputs).loss * count for (inputs, _), count in zip(calls, counts, strict=True)) / sum(counts)
        loss.backward()
        plain_update(model, optimizer, expected, loss)
    alone = model(**steps[0][0][0]).aux_loss.detach()

    for stage in (1, 3):
        with engine_for(MIXTRAL, stage=stage) as engine:
            results = []
            for calls in steps:
                for inputs, _ in (each for batch in calls if len((each := share(batch, engine))[0]["labels"])):
                    count = (inputs["labels"][:, 1:] >= 0).sum()
                    engine.backward(engine(**inputs).loss * count, count)
                results.append(engine.step())
            if engine.is_main:
                with torch.no_grad():
                    assert_close(engine(**steps[0][0][0]).aux_loss, alone)
            assert_close(engine(**share(steps[0][0], engine)[0]).aux_loss.detach(), alone)
            assert_same_history(history_of(engine, results), expected, f"stage {stage}")


def test_each_call_of_a_manual_loop_is_a_global_batch():
    run_ranks(3, manual_loop, limit=170)


def test_the_count_and_the_step_draw_the_same_jitter():
    hook, case = mock.Mock(return_value=None), replace(MIXTRAL, build=partial(mixtral, router_jitter_noise=0.5))
    with engine_for(case, config=ONE_EACH) as engine:
        engine.model.model.layers[1].mlp.gate.register_forward_hook(hook)
        engine.train_step(*case.batches([2])[0])
    logits = [call.args[2][0] for call in hook.call_args_list]
    assert len(logits) == 4 and torch.equal(logits[0], logits[2]) and torch.equal(logits[1], logits[3])


def test_what_cannot_be_put_together_is_refused():
    def per_layer(gate_logits, num_experts=None, top_k=2, attention_mask=None):
        return sum(usual((layer,), num_experts, top_k, attention_mask) for layer in gate_logits) / len(gate_logits)

    usual, squared = modeling_mixtral.load_balancing_loss_func, lambda output, _: (output.aux_loss**2, 1)
    engine = engine_for(replace(OWN_MEAN, loss_fn=squared), config=ONE_EACH)
    with engine, pytest.raises(phalanx.UsageError, match="not linear in the router's aux_loss"):
        engine.train_step(*OWN_MEAN.batches([2])[0])
    engine, other = engine_for(MIXTRAL, config=ONE_EACH), {"load_balancing_loss_func": per_layer}
    with engine, mock.patch.multiple(modeling_mixtral, **other), pytest.raises(phalanx.UsageError, match="no known"):
        engine.train_step(*MIXTRAL.batches([2])[0])
    assert modeling_mixtral.load_balancing_loss_func is usual


@pytest.mark.parametrize("family", ["qwen3_moe", "doge", "nllb-moe", "switch_transformers"])
def test_the_sums_of_any_parts_give_the_familys_own_loss(family):
    with torch.device("meta"):
        functions = RouterFunctions(transformers.AutoModel.from_config(tiny_config(family)))
    module = getattr(transformers.models, name := family.replace("-", "_"))
    module, draw = getattr(module, f"modeling_{name}"), random.Random(0)
    torch.manual_seed(0)

    def call(logits, mask):
        if family == "switch_transformers":
            return module.load_balancing_loss_func(logits[0].softmax(-1), logits[0].argmax(-1))
        if family == "doge":
            keys = tuple(layer.flatten(0, 1).view(-1, 2, 3).transpose(0, 1) for layer in logits)
            return module.load_balancing_loss_func(keys, 9, 3, 2, mask)
        return module.load_balancing_loss_func(tuple(layer.flatten(0, 1) for layer in logits), 6, 2, mask)

    for _ in range(5):
        logits, edge = torch.randn(3, 5, 7, 6) + torch.randn(5, 1, 6), draw.randint(1, 4)
        mask = draw.choice([torch.rand(5, 7) < 0.7, torch.ones(5, 7)]).long()
        with functions.held_back() as calls:
            call(logits[:, :edge], mask[:edge]), call(logits[:, edge:], mask[edge:])
        first, second = (each.sums() for each in calls)
        assert_close(first.loss_of(first.vector + second.vector).float(), call(logits, mask))


def four_ranks():
    layouts = [at(3, **PIPELINE), at(3, **TENSOR), at(1, **TENSOR, **ONE_EACH), at(0, **PIPELINE, **TENSOR)]
    layouts += [at(3, data_size=3), at(1, data_size=3, **ONE_EACH), at(2, zero={"stage": 2, "replicas": 2})]
    layouts += [at(3, **CONTEXT), at(0, **EXPERT, **CONTEXT), at(3, **EXPERT, **ONE_EACH), at(1, **EXPERT, **PIPELINE)]
    layouts += [at(0, **CONTEXT, **PIPELINE), at(0, **CONTEXT, **TENSOR), at(0, **EXPERT, **TENSOR)]
    layouts += [at(0, pipeline={"size": 2, "schedule": "zero_bubble"})]
    check_parity(MIXTRAL, [{**each, "transport": "shm"} for each in layouts], rows=(7, 2))


@pytest.mark.full
def test_products_on_four_ranks():
    run_ranks(4, four_ranks, limit=170)


def on_cuda():
    layouts = [at(3), at(2, **ONE_EACH), at(0, **PIPELINE)]
    check_parity(MIXTRAL, [{**each, "transport": "torch"} for each in layouts], rows=(5, 2, 4), device="cuda")


@pytest.mark.gpu
def test_steps_on_gpus():
    on_gpus("nccl", on_cuda)


def predict_in_stages():
    case = Case(mixtral, padded_batch)
    ((inputs, _),) = case.batches([1])
    with engine_for(case, config=PIPELINE | TENSOR) as engine:
        output = engine.predict(inputs)
    expected = case.model().eval()(**inputs)
    assert_close((output.logits, output.aux_loss), (expected.logits.detach(), expected.aux_loss.detach()))


@pytest.mark.slow
def test_a_pipeline_with_split_layers_predicts_the_router_loss():
    run_ranks(4, predict_in_stages)
