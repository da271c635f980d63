"""Q/K/V and gate/up as shared matmuls, the residual add in the norm, and weight gradients behind a collective."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from phalanx.distributed import Group
from phalanx.distributed.module_probe import ModuleProbe
from phalanx.model import gradient_sinks
from phalanx.model.fusion import fuse_layers, matmul
from phalanx.model.fusion.dispatch import has_kernels
from phalanx.parallel.zero import reducer
from support.gpus import on_gpus
from support.models import VOCABULARY, Case, token_batch
from support.parity import assert_close, check_parity, engine_for
from support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not has_kernels(), reason="this CPU uses torch's kernels")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
IDS = torch.arange(22).view(2, 11)
NORM, JOINED, PACKED = "_ResidualNormBackward", "_LinearsBackward", "_PackedSwiGLUBackward"
WHOLE_BLOCKS = 1 << 20  # elements in a unit, so that a block's weights are in one bucket


def build(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | HEADS | {"initializer_range": 0.1} | changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


LLAMA = Case(build, token_batch)


@contextmanager
def at_any_size():
    with mock.patch.object(gradient_sinks, "MIN_ELEMENTS", 0), mock.patch.object(matmul, "_MIN_ELEMENTS", 0):
        yield


def nodes_behind(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return Counter(name for node in seen if (name := type(node).__name__) in (NORM, JOINED, PACKED))


def fused_nodes(model, loss_of=lambda model: model(input_ids=IDS, labels=IDS, use_cache=False).loss):
    """Counts them, once the loss and the gradients have proved equal to the model's own."""
    flat, results = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), []
    torch.nn.utils.vector_to_parameters(flat, model.parameters())  # end to end, as in a bucket
    with ExitStack() as undo, at_any_size():
        for is_fused in (False, True):
            if is_fused:
                fuse_layers(model, undo, on_gpu=False, sinks=True)
            loss = loss_of(model)
            results.append((loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)))
    assert_close(*results)
    return nodes_behind(loss)


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, {NORM: 4, JOINED: 4, PACKED: 2}),
        ("qwen3", {}, {NORM: 4, JOINED: 4, PACKED: 2}),
        ("qwen2", {}, {NORM: 4, JOINED: 2, PACKED: 2}),  # its biases lie between the query, the key and the value
        ("llama", {"hidden_act": "gelu"}, {NORM: 4, JOINED: 4}),
        ("mixtral", {"num_local_experts": 3}, {NORM: 4, JOINED: 2}),
        ("granite", {"residual_multiplier": 0.5}, {JOINED: 4, PACKED: 2}),
        ("gemma2", {}, {JOINED: 4}),
    ],
)
def test_a_model_gets_what_fits_it(family, changes, expected):
    assert fused_nodes(build(family, **changes)) == expected


def test_a_hook_or_a_replaced_forward_is_obeyed_and_the_watchdogs_hook_changes_nothing():
    model = build()
    first, second = model.model.layers
    first.post_attention_layernorm.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    first.self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].cos())
    first.mlp.up_proj.register_forward_hook(lambda _, __, output: output.mul_(3))
    second.input_layernorm.forward = torch.tanh
    second.self_attn.v_proj.forward = partial(torch.narrow, dim=-1, start=0, length=16)
    assert fused_nodes(model) == {JOINED: 1, PACKED: 1}
    with mock.patch.object(ModuleProbe, "disarm"):
        (probe := ModuleProbe()).arm()
        try:
            assert fused_nodes(build()) == {NORM: 4, JOINED: 4, PACKED: 2}
        finally:
            probe._handle.remove()


def test_the_models_own_gradient_checkpointing_still_recomputes():
    model, calls = build(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(None))
    assert fused_nodes(model) == {JOINED: 4, PACKED: 2}
    assert len(calls) == 4


def test_a_gradient_penalty_and_a_loss_that_uses_only_the_keys():
    def penalty(model):
        hidden = torch.arange(64.0).sin().view(1, 2, 32).requires_grad_()
        mixed = model.model.layers[0].mlp(hidden).square().sum()
        return torch.autograd.grad(mixed, hidden, create_graph=True)[0].square().sum()

    assert fused_nodes(build(), penalty)[JOINED] == 1
    keys = fused_nodes(build(num_hidden_layers=1), lambda model: model(IDS).past_key_values.layers[0].keys.sum())
    assert keys == {NORM: 1, JOINED: 1}


def layouts(device):
    configs = [
        {"zero": {"stage": 1}, "micro_batch_size": 1},
        {"zero": {"stage": 3}, "activation_checkpointing": True},
        {"zero": {"stage": 3}, "activation_offload": True, "mlp_tile_size": 8},
        {"activation_checkpointing": "keep_matmuls"},
        {"tensor": {"size": 2}, "micro_batch_size": 2},
        {"tensor": {"size": 2, "sequence_parallel": True}, "activation_checkpointing": True},
        {"context": {"size": 2}},
    ]
    options = {"transport": "torch", "unit": WHOLE_BLOCKS}
    with at_any_size():
        all_layouts = [options | {"config": {"precision": "fp32", **config}} for config in configs]
        check_parity(LLAMA, all_layouts, rows=(4, 3), device=device)


@pytest.mark.slow
def test_every_layout_equals_one_process():
    run_ranks(2, layouts, "cpu")


@pytest.mark.gpu
def test_every_layout_equals_one_process_on_cuda():
    on_gpus("nccl", layouts, "cuda")


def with_data_ranks_or_a_pipeline():
    split = {"precision": "fp32", "tensor": {"size": 2}}
    configs = [split | {"zero": {"stage": 3}}, split | {"pipeline": {"size": 2, "schedule": "1f1b"}}]
    with at_any_size():
        case = Case(partial(build, num_key_value_heads=1, tie_word_embeddings=True), token_batch)
        check_parity(case, [{"unit": 4000, "config": config} for config in configs], rows=(4, 3))


@pytest.mark.slow
def test_deferred_weight_gradients_keep_nccls_rules():
    run_ranks(4, with_data_ranks_or_a_pipeline)


def order_of_backward(sequence_parallel):
    """Returns each sum of the backward pass with the shapes of the gradients that were computed before its wait."""
    in_flight, found, multiply = [], [], reducer.matmul_into

    def watched(name):
        def call(group, *args, what, **kwargs):
            work = plain(group, *args, what=what, **kwargs)
            if not what.endswith(("self_attn", "mlp")):
                return work
            in_flight.append([])
            return mock.Mock(wait=lambda: (found.append((what.split(".")[-1], in_flight.pop())), work.wait()))

        plain = getattr(Group, name)
        return mock.patch.object(Group, name, call)

    def matmul_into(total, *args, **kwargs):
        for shapes in in_flight:
            shapes.append(tuple(total.shape))
        return multiply(total, *args, **kwargs)

    config = {"precision": "fp32", "tensor": {"size": 2, "sequence_parallel": sequence_parallel}}
    with (
        at_any_size(),
        engine_for(LLAMA, transport="torch", unit=WHOLE_BLOCKS, config=config) as engine,
        watched("all_reduce"),
        watched("reduce_scatter"),
        mock.patch.object(reducer, "matmul_into", matmul_into),
    ):
        engine.train_step(*LLAMA.batches([2])[0])
    return found


def orders_of_backward():
    return [order_of_backward(sequence_parallel) for sequence_parallel in (False, True)]


def test_one_matmul_makes_a_modules_weight_gradients_while_its_collective_is_in_flight():
    assert run_ranks(2, orders_of_backward)[0] == [[("mlp", [(48, 32)]), ("self_attn", [(32, 32)])] * 2] * 2


def pipelines_in_bf16():
    """Returns the number of our matmuls in the last step of each layout."""
    case, counts = Case(partial(build, tie_word_embeddings=True), token_batch), []
    cuts = {"split": ["model.layers.1.self_attn.k_proj"], "shared_params": "transmit"}
    for pipeline in ({"schedule": "1f1b", **cuts}, {"schedule": "zbv"}):
        found = []
        for fuses in (False, True):
            config = {"precision": "bf16", "pipeline": {"size": 2, **pipeline}, "fuse_layers": fuses}
            with (
                at_any_size(),
                mock.patch.multiple(matmul, has_bf16_matmul=bool, has_fast_bf16=lambda _: False, _MIN_WIDENED_WORK=0),
                mock.patch.object(matmul, "_widened_matmul", partial(counted, calls := [], matmul._widened_matmul)),
                engine_for(case, transport="shm", config=config | {"micro_batch_size": 1}) as engine,
            ):
                steps = [(calls.clear(), engine.train_step(*batch))[1] for batch in case.batches((4, 4))]
            counts.append(len(calls))
            found.append([number for step in steps for number in (step.loss, step.grad_norm)])
        assert found[1] == pytest.approx(found[0], rel=2**-6), pipeline
    return counts


def counted(calls, function, *args, **kwargs):
    calls.append(None)
    return function(*args, **kwargs)


def test_all_matmuls_of_a_pipeline_are_ours():
    layers, micro_batches = 2 * 7 + 1, 4
    totals = [sum(counts) for counts in zip(*run_ranks(2, pipelines_in_bf16), strict=True)]
    assert totals == [0, 3 * layers * micro_batches] * 2
