"""The expert and context axes in products with each other and all older ones, and checkpoints between such layouts."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from finetune.todays_models import QWEN_3_5

from support.gpus import on_gpus
from support.mixtures import SIZES, adapted, mixture
from support.models import VOCABULARY, Case
from support.parity import adamw, assert_close, check_parity, engine_for, share, train_plain
from support.ranks import run_ranks

AXES = ("expert", "context", "tensor", "pipeline")


def hybrid():
    """A mixture with a DeltaNet layer and an attention layer."""
    experts = {"num_experts": 5, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    sizes = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
    config = transformers.AutoConfig.for_model("qwen3_5_moe_text", **sizes | QWEN_3_5 | experts)
    return transformers.AutoModelForCausalLM.from_config(config)


MODELS = {
    "qwen3": mixture,
    "one key-value head": partial(mixture, num_key_value_heads=1),
    "sinks and windows": partial(mixture, "gpt_oss", sliding_window=3),
    "balance loss": partial(mixture, output_router_logits=True, router_aux_loss_coef=0.3),
    "lora": adapted,
    "hybrid": hybrid,
}


def batch(form, length, samples, generator):
    ids, places = torch.randint(VOCABULARY, (samples, length), generator=generator), torch.arange(length)
    inputs, ends = {"input_ids": ids, "labels": ids}, torch.randint(2, length + 1, (samples, 1), generator=generator)
    if form == "padded":
        inputs |= {"attention_mask": (places < ends).long(), "labels": ids.masked_fill(places >= ends, -100)}
    if form == "packed":
        inputs["position_ids"] = torch.where(places < ends, places, places - ends)
    return inputs, None


def case(model="qwen3", form="packed", length=9):
    return Case(MODELS[model], partial(batch, form, length))


def layout(stage=0, transport="shm", **config):
    sizes = {axis: {"size": config.pop(axis)} for axis in AXES if axis in config}
    return {"transport": transport, "config": {"zero": {"stage": stage}, "precision": "fp32", **sizes, **config}}


def draw_layout(rng, ranks):
    """Draws each axis in turn from what the others have left. The ranks that remain are data ranks, or idle."""
    sizes, left = {}, ranks
    first = rng.choice(AXES[:2])
    for axis in (first, *rng.sample([axis for axis in AXES if axis != first], 3)):
        choices = [size for size in ((2, 2, 2, 2, 2, 3, 4) if axis in AXES[:2] else (2,)) if size <= left]
        if choices and (axis == first or rng.random() < 0.6):
            sizes[axis] = rng.choice(choices)
            left //= sizes[axis]
    options = {"micro_batch_size": rng.choice([None, 1, 2]), "activation_checkpointing": rng.random() < 0.4}
    options |= {"clip_grad_norm": rng.choice([None, 0.5]), "data_size": left * sizes.get("expert", 1)}
    return layout(rng.randrange(4), rng.choice(["shm", "shm", "shm", "strict", "torch"]), **sizes, **options)


def random_layouts(seeds):
    """Returns the axes that were drawn."""
    axes = set()
    for seed in seeds:
        rng = random.Random(seed)
        drawn = draw_layout(rng, dist.get_world_size())
        data = rng.choice(list(MODELS)), rng.choice(["plain", "padded", "packed"]), rng.randint(2, 13)
        try:
            check_parity(case(*data), [drawn], rows=(rng.randint(1, 6), rng.randint(1, 6)))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {data}, {drawn}") from error
        axes.update(axis for axis in AXES if axis in drawn["config"])
    return axes


@pytest.mark.filterwarnings("ignore:.*ranks are idle")
@pytest.mark.timeout(420)
@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (4, (0, 15)),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [(4, range(1, 8)), (4, range(8, 15)), (4, range(16, 23))]
        ),
        pytest.param(8, range(23, 28), marks=pytest.mark.full),
    ],
)
def test_a_random_product_of_the_axes_gives_parity(ranks, seeds):
    assert run_ranks(ranks, random_layouts, seeds, limit=400)[0] >= {"expert", "context"}


THREE_AXES = {
    "tensor": (case(), layout(3, expert=2, context=2, tensor=2, activation_checkpointing=True)),
    "pipeline": (case("hybrid"), layout(1, "strict", expert=2, context=2, pipeline=2, clip_grad_norm=0.5)),
    "data": (case("balance loss", "padded"), layout(3, expert=2, context=2, micro_batch_size=1)),
}


@pytest.mark.parametrize(
    "third",
    [pytest.param(axis, marks=pytest.mark.slow if axis == "tensor" else pytest.mark.full) for axis in THREE_AXES],
)
def test_three_axes_on_eight_ranks(third):
    model, drawn = THREE_AXES[third]
    run_ranks(8, check_parity, model, [drawn], rows=(5, 1), limit=170)


@pytest.mark.gpu
@pytest.mark.parametrize("third", THREE_AXES)
def test_three_axes_on_eight_gpus(third):
    model, drawn = THREE_AXES[third]
    on_gpus("nccl", check_parity, model, [drawn | {"transport": "torch"}], ranks=8, rows=(5, 1), device="cuda")


def relay(model, layouts, folder):
    """Takes each step in another layout, from the checkpoint of the one before. Adam's state must come along."""
    batches, losses = model.batches([4] * len(layouts)), []
    for step, (drawn, data) in enumerate(zip(layouts, batches, strict=True)):
        with engine_for(model, adamw, **drawn) as engine:
            if step:
                engine.load(folder)
            losses.append(engine.train_step(*share(data, engine)).loss)
            engine.save(folder)
            state = engine.full_state_dict()
    expected = train_plain(model, batches, adamw)
    assert_close((losses, state), (expected.losses, expected.state))


@pytest.mark.parametrize(
    "model", [pytest.param("qwen3", marks=pytest.mark.slow), pytest.param("lora", marks=pytest.mark.full)]
)
def test_a_checkpoint_moves_between_the_layouts(model, tmp_path):
    layouts = [
        layout(3, expert=2, context=2),
        layout(1, context=2, tensor=2),
        layout(2, expert=4),
        layout(3, context=4),
        layout(0, expert=2, pipeline=2),
    ]
    run_ranks(4, relay, case(model), layouts, tmp_path, limit=170)
