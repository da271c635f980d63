"""Tensor parallelism, alone and with every other kind, against one plain process."""

import random
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest
import torch.distributed as dist
from split_models import CASES, HOMEMADE, HOMEMADE_PLAN

import phalanx
from phalanx.config import as_config
from phalanx.parallel.tensor import plan_tensor
from support.parity import adamw, check_parity
from support.ranks import run_ranks

BATCH_SIZES = (5, 1, 4)


def layout(size=2, stage=0, transport="shm", *, sequence=False, plan="auto", stages=1, schedule="auto", **config):
    config |= {"tensor": {"size": size, "plan": plan, "sequence_parallel": sequence}}
    config |= {"pipeline": {"size": stages, "schedule": schedule}}
    zero = {"stage": stage, **config.pop("zero", {})}
    return {"transport": transport, "config": {**config, "zero": zero}}


def families(names):
    for name in names:
        check_parity(CASES[name], [layout()], rows=BATCH_SIZES[:2])


def test_families_with_their_own_or_a_built_in_plan():
    run_ranks(2, families, ["tied", "gpt2", "bert", "vit", "qwen3", "lora"])


@pytest.mark.full
def test_more_families():
    run_ranks(2, families, ["phi3", "gemma2", "olmo2", "gpt_neox", "mixtral", "gpt2 with lora"])


def split_sequences(names):
    for name in names:
        check_parity(CASES[name], [layout(sequence=True, activation_checkpointing=True)], rows=BATCH_SIZES[:2])


def test_a_sequence_of_odd_length_is_split_too():
    run_ranks(2, split_sequences, ["tied", "gpt2"])


@pytest.mark.full
def test_more_families_split_their_sequences():
    run_ranks(2, split_sequences, ["bert", "vit", "qwen3", "gemma2", "lora"])


def own_plan():
    layouts = [
        layout(plan=HOMEMADE_PLAN, stage=1, clip_grad_norm=0.1),
        layout(plan=HOMEMADE_PLAN, stage=3, transport="strict", sequence=True, micro_batch_size=2),
        layout(plan=HOMEMADE_PLAN, stage=2, transport="torch", activation_checkpointing=True),
        layout(plan=HOMEMADE_PLAN, stages=2, clip_grad_norm=0.1),
    ]
    check_parity(HOMEMADE, layouts, rows=BATCH_SIZES)


@pytest.mark.filterwarnings("ignore:.*ranks are idle")
def test_a_users_plan_with_data_ranks_a_pipeline_clipping_and_an_idle_rank():
    run_ranks(5, own_plan)


def eight_ranks(stage, transport):
    clipped = {"stage": stage, "transport": transport, "clip_grad_norm": 0.5}
    check_parity(CASES["tied"], [layout(stages=2, **clipped)], rows=BATCH_SIZES)
    check_parity(CASES["llama"], [layout(4, **clipped)], rows=BATCH_SIZES)


@pytest.mark.parametrize(
    ("stage", "transport"),
    [(3, "strict"), *(pytest.param(*each, marks=pytest.mark.full) for each in ((1, "strict"), (1, "shm"), (3, "shm")))],
)
def test_three_dimensions_on_eight_ranks(stage, transport):
    run_ranks(8, eight_ranks, stage, transport)


def with_offload(folder):
    offload = {"offload_optimizer": "disk", "offload_params": "cpu", "offload_dir": folder}
    layouts = [layout(stage=3, zero=offload, activation_offload=True), layout(stage=2, zero={"replicas": 2})]
    check_parity(CASES["gpt2"], layouts, rows=BATCH_SIZES, make_optimizer=adamw)


@pytest.mark.full
def test_offload_replicas_and_adam(tmp_path):
    run_ranks(4, with_offload, str(tmp_path))


# The tensor sizes, among 2, 3 and 4, that divide a model's heads. Phi-3 and OLMo 2 all-gather their heads.
FITTING_SIZES = {
    **dict.fromkeys(CASES, (2, 4)),
    **dict.fromkeys(["phi3", "olmo2"], (2, 3, 4)),
}
NEEDS_THE_WHOLE_SEQUENCE = {"phi3": r"self_attn\.\w+_proj", "olmo2": r"self_attn\.\w+_proj", "mixtral": r"mlp\.gate"}


def expected_refusal(name, size, sequence):
    """Returns a pattern for the message with which a layout must be refused, or None if it must train."""
    if size not in FITTING_SIZES[name]:
        return rf"^tensor\.size: {size} does not divide the 4 attention heads; try 2, 4"
    if sequence and name in NEEDS_THE_WHOLE_SEQUENCE:
        return rf"^tensor\.sequence_parallel: model\.layers\.0\.{NEEDS_THE_WHOLE_SEQUENCE[name]} needs the whole"
    return None


def refused_if(pattern):
    return pytest.raises(phalanx.ConfigError, match=pattern) if pattern else nullcontext()


@pytest.mark.parametrize("name", CASES)
def test_the_plan_refuses_exactly_the_layouts_that_do_not_fit(name):
    model = CASES[name].build()
    for size, sequence in product((2, 3, 4), (False, True)):
        with refused_if(expected_refusal(name, size, sequence)):
            plan_tensor(model, as_config({"tensor": {"size": size, "sequence_parallel": sequence}}).tensor)


def random_layouts(seeds):
    """Returns the seeds whose layouts trained."""
    trained = []
    for seed in seeds:
        rng = random.Random(seed)
        name, length = rng.choice(list(CASES)), rng.randint(2, 11)
        size = rng.choice([2, 2, 2, 3, 4])
        stages = rng.choice([1, 2]) if 2 * size <= dist.get_world_size() else 1
        choices = {
            "stage": rng.randrange(4),
            "transport": rng.choice(["shm", "strict"]),
            "sequence": rng.random() < 0.4,
            "schedule": rng.choice(["auto", "1f1b", "zero_bubble"]),
            "micro_batch_size": rng.choice([None, 1, 3]),
            "activation_checkpointing": rng.random() < 0.4,
        }

        def batch(samples, generator, full=CASES[name].batch, length=length):
            inputs, _ = full(samples, generator)
            return {key: x[:, -length:].contiguous() if x.dim() == 2 else x for key, x in inputs.items()}, None

        case, batch_sizes = replace(CASES[name], batch=batch), (rng.randint(1, 6), rng.randint(1, 6))
        try:
            with refused_if(expected_refusal(name, size, choices["sequence"])):
                check_parity(case, [layout(size, stages=stages, **choices)], rows=batch_sizes)
                trained.append(seed)
        except (Exception, pytest.fail.Exception) as error:
            label = f"seed {seed}: {name}, tensor {size}, pipeline {stages}, length {length}, {choices}"
            raise AssertionError(f"{label}: {error}") from error
    return trained


@pytest.mark.parametrize(
    "seeds", [(*range(5), 7, 27), *(pytest.param(range(n, n + 15), marks=pytest.mark.full) for n in (5, 20))]
)
def test_a_random_layout_gives_parity_unless_it_is_one_that_must_be_refused(seeds):
    first, *others = run_ranks(4, random_layouts, seeds)
    assert others == [first] * 3
    assert 0 < len(first) < len(seeds), "the seeds should include layouts of both kinds"
