"""Context parallelism, alone and with every other kind, against one plain process."""

from dataclasses import replace

import pytest
import torch
from cut_models import CASES, layout

from support.parity import check_parity
from support.ranks import run_ranks

BATCH_SIZES = (5, 1, 4)
COMMON = ["llama", "packed ring", "padded", "caps in a ring", "sinks", "long rope", "gpt2", "lora", "homemade"]


def train(names, layouts, rows=BATCH_SIZES[:2], device="cpu"):
    for name in names:
        try:
            check_parity(CASES[name], layouts, rows=rows, device=device)
        except Exception as error:
            raise AssertionError(name) from error


def test_models_and_batches_on_two_ranks():
    run_ranks(2, train, COMMON, [layout()])


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 3, 4])
def test_all_models_and_batches(size):
    run_ranks(size, train, list(CASES), [layout(size)], limit=170)


def test_a_scripts_loss_on_a_batch_that_is_split_as_well():
    run_ranks(2, train, ["shifted loss", "masked loss", "pooled loss"], [layout(micro_batch_size=2)])


def test_sequences_may_be_shorter_than_the_group():
    run_ranks(3, train, ["short"], [layout(3)], (4, 3))


def test_with_zero_and_recomputation():
    layouts = [
        layout(stage=1, transport="torch", clip_grad_norm=0.1),
        layout(stage=3, transport="strict", activation_checkpointing=True, micro_batch_size=2),
    ]
    run_ranks(4, train, ["packed ring"], layouts, BATCH_SIZES)


def own_checkpointing(reentrant):
    def build():
        model = CASES["packed"].build()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check_parity(replace(CASES["packed"], build=build), [layout(), layout(stage=3)], rows=BATCH_SIZES[:2])


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_with_transformers_own_gradient_checkpointing(reentrant):
    run_ranks(2, own_checkpointing, reentrant)


@pytest.mark.slow
def test_with_tensor_parallelism():
    layouts = [layout(tensor={"size": 2}), layout(stage=3, tensor={"size": 2, "sequence_parallel": True})]
    run_ranks(4, train, ["packed"], layouts)


@pytest.mark.slow
def test_with_a_pipeline():
    run_ranks(4, train, ["packed ring", "gpt2"], [layout(stage=1, transport="strict", pipeline={"size": 2})])


@pytest.mark.full
def test_with_expert_parallelism():
    layouts = [layout(stage=3, transport="strict", expert={"size": 2}, activation_checkpointing=True)]
    run_ranks(4, train, ["mixture"], layouts)


@pytest.mark.full
def test_ranks_whose_tokens_would_choose_different_modules_stay_in_step():
    run_ranks(2, train, ["listed experts"], [layout(stage=stage, transport="strict") for stage in (0, 3)])


@pytest.mark.full
def test_more_products():
    layouts = [
        layout(stage=2, zero={"replicas": 2, "offload_optimizer": "cpu"}, fuse_layers=False),
        layout(stage=3, activation_checkpointing=True, activation_offload=True),
        layout(pipeline={"size": 2, "schedule": "interleaved", "split": ["model.layers.1", "model.norm", "lm_head"]}),
        layout(pipeline={"size": 2}, activation_checkpointing=True),
        layout(data_size=1),  # which leaves ranks idle
    ]
    run_ranks(4, train, ["packed", "caps in a ring", "masked loss"], layouts, BATCH_SIZES, limit=170)


@pytest.mark.full
def test_three_axes_on_eight_ranks():
    layouts = [
        layout(stage=1, tensor={"size": 2, "sequence_parallel": True}, pipeline={"size": 2}),
        layout(stage=3, transport="strict", tensor={"size": 2}, activation_checkpointing=True),
    ]
    run_ranks(8, train, ["packed", "lora"], layouts, BATCH_SIZES, limit=170)


@pytest.mark.full
def test_experts_and_a_third_axis_on_eight_ranks():
    layouts = [layout(stage=1, expert={"size": 2}, **{axis: {"size": 2}}) for axis in ("tensor", "pipeline")]
    run_ranks(8, train, ["mixture"], layouts, BATCH_SIZES, limit=170)


@pytest.mark.inductor
def test_with_compiled_blocks():
    run_ranks(2, train, ["packed ring"], [layout(stage=3, compile=True, activation_checkpointing=True)], limit=170)


def compiled_loss():
    case = CASES["masked loss"]
    compiled = torch.compile(case.loss_fn, backend="aot_eager")
    check_parity(replace(case, loss_fn=lambda *args: compiled(*args)), [layout()], rows=BATCH_SIZES[:2])


@pytest.mark.full
def test_with_a_loss_that_the_script_has_compiled():
    run_ranks(2, compiled_loss)


@pytest.mark.gpu
def test_on_gpus():
    layouts = [layout(transport="torch"), layout(stage=3, transport="torch", activation_checkpointing=True)]
    run_ranks(2, train, [*COMMON, "masked loss"], layouts, device="cuda", limit=170)
