"""The bf16 matmul and linear layer against torch. Small integers make every sum exact, in any order."""

import random
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from phalanx.model.fusion import fuse_layers, matmul, matmul_bf16
from phalanx.model.fusion.matmul import has_bf16_matmul, linear
from phalanx.parallel.head import LogitTransform, head_loss
from phalanx.runtime import native
from support.models import CASES, Case, llama
from support.parity import engine_for, share
from support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not has_bf16_matmul(), reason="this CPU uses torch's matmul")

VARIANTS = [name for name in native.extension.variants() if name in ("amx", "avx512_bf16")] if has_bf16_matmul() else []


@pytest.fixture(params=VARIANTS)
def kernel(request, monkeypatch):
    """At any size, with its calls counted."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    native.extension.use_variant(request.param)
    monkeypatch.setattr(matmul, "_MIN_ELEMENTS", 0)
    with mock.patch.object(native.extension, "multiply", wraps=native.extension.multiply) as counted, torch.no_grad():
        yield counted
    native.extension.use_variant(VARIANTS[0])
    torch.set_num_threads(threads)


def small_integers(*shape):
    return torch.randint(-4, 5, shape).bfloat16()


def laid_out(matrix, rng):
    """Equal values: transposed, with gaps, or amid NaNs that a read beyond an edge would bring in."""
    if rng.random() < 0.5:
        return laid_out(matrix.T, rng).T
    step = rng.choice([1, 1, 1, 2])
    around = matrix.new_full((len(matrix) + 2, step * matrix.shape[1] + rng.randint(1, 40)), torch.nan)
    return around[1:-1, 1::step][:, : matrix.shape[1]].copy_(matrix)


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_and_layout_is_summed_exactly_and_rounded_once(seed, kernel):
    rng = random.Random(seed)
    for _ in range(25):
        edges = (1, 2, 7, 8, 31, 32, 33, rng.randint(1, 200), rng.choice([513, 640, 641, 1025, 1283]))
        rows, inner, columns = rng.choices(edges, k=3)
        left, right, bias = small_integers(rows, inner), small_integers(inner, columns), small_integers(columns)
        bias = rng.choice([bias, None])
        around = torch.full((rows + 2, columns), 7.0, dtype=torch.bfloat16)
        torch.set_num_threads(rng.randint(1, 5))
        matmul_bf16(laid_out(left, rng), laid_out(right, rng), bias, around[1:-1])
        exact = left.double() @ right.double() + (0 if bias is None else bias)
        assert torch.equal(around[1:-1], exact.bfloat16()), (rows, inner, columns)
        assert around[[0, -1]].eq(7).all()
    assert kernel.call_count == 25


def test_it_is_as_close_as_torchs_and_the_same_on_any_threads(kernel):
    left, right = torch.randn(530, 1300).bfloat16(), torch.randn(1300, 1100).bfloat16()
    results = [torch.set_num_threads(threads) or matmul_bf16(left, right) for threads in (1, 2, 7)]
    assert all(torch.equal(results[0], other) for other in results[1:])
    exact = left.double() @ right.double()
    assert (results[0] - exact).norm() <= 1.001 * (left @ right - exact).norm()


def test_nan_and_infinity_reach_only_their_own_row_and_column(kernel):
    left, right = torch.ones(9, 33, dtype=torch.bfloat16), torch.ones(33, 35, dtype=torch.bfloat16)
    left[8, 32], right[32, 34] = torch.inf, torch.nan
    torch.testing.assert_close(matmul_bf16(left, right), (left.float() @ right.float()).bfloat16(), equal_nan=True)


def test_what_does_not_fit_gets_torchs_error(kernel):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(small_integers(3, 4), small_integers(5, 6), None)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul_bf16(small_integers(3, 4), small_integers(5, 6))
    with pytest.raises(RuntimeError, match="dtype"):
        linear(small_integers(3, 4), torch.ones(5, 4), None)
    assert linear(small_integers(0, 4), small_integers(5, 4), None).shape == (0, 5) and not kernel.called


@pytest.mark.parametrize("trains", ["xwb", "x", "w", "b", "wb"])
@pytest.mark.parametrize("rows", [(5,), (2, 3, 4)], ids=str)
def test_a_linear_layer_has_torchs_gradients_and_saves_only_what_they_need(trains, rows, kernel):
    given = dict(zip("xwb", (small_integers(*rows, 6), small_integers(7, 6), small_integers(7)), strict=True))
    wanted, grad, results = [given[name].requires_grad_() for name in trains], small_integers(*rows, 7), []
    for function in (functional.linear, linear):
        saved = []
        with torch.enable_grad():
            with torch.autograd.graph.saved_tensors_hooks(lambda t, to=saved: to.append(t.numel()) or t, lambda t: t):
                out = function(*given.values()).add_(1)
            results.append((out, torch.autograd.grad(out, wanted, grad), sorted(saved)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kernel.call_count == 1 + len(trains.strip("b"))


def test_a_gradient_penalty_and_a_count_of_operations(kernel):
    x, weight, results = small_integers(5, 6).requires_grad_(), small_integers(7, 6).requires_grad_(), []
    for function in (functional.linear, linear):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(function(x, weight, None).sum(), x, create_graph=True)
            with FlopCounterMode(display=False) as counter:
                function(x, weight, None)
            results.append((torch.autograd.grad(slope.square().sum(), weight), counter.get_total_flops()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_layer_whose_weight_is_computed_keeps_its_own_code(kernel):
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))).bfloat16()
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False, linear_layers=True)
        model(small_integers(3, 4))
        model.eval()(small_integers(3, 4))
    assert kernel.call_count == 1


def test_a_gradient_without_memory(kernel):
    weight = small_integers(7, 6).requires_grad_()
    with torch.enable_grad():
        assert not torch.autograd.grad(linear(small_integers(5, 6), weight, None).sgn().sum(), weight)[0].any()


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is functional.linear else result


def test_a_scripts_mode_sees_the_layer_and_its_compiler_traces_it(kernel):
    layer, x = nn.Linear(4, 4).bfloat16(), small_integers(3, 4).requires_grad_()
    expected = layer(x)
    with ExitStack() as undo, torch.enable_grad():
        fuse_layers(layer, undo, on_gpu=False, linear_layers=True)
        assert torch.equal(torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(x), expected)
        with Doubling():
            out = checkpoint(layer, x, use_reentrant=False)
        out.sum().backward()
    assert torch.equal(out, 2 * expected) and not kernel.called


def test_the_head_takes_it_only_where_layers_are_fused(kernel):
    hidden, weight, labels = torch.randn(40, 24).bfloat16(), torch.randn(50, 24).bfloat16() / 4, torch.arange(40)
    inputs, results = [each.requires_grad_() for each in (hidden, weight, torch.randn(50).bfloat16())], []
    for fuses in (False, True):
        with torch.enable_grad():
            loss = head_loss(*inputs, labels, LogitTransform(scale=0.5), fuses=fuses)
            results.append((loss, torch.autograd.grad(loss, inputs)))
        assert kernel.call_count == 3 * fuses
    torch.testing.assert_close(*results)


def biased():
    return llama(num_attention_heads=2, num_key_value_heads=2, attention_bias=True, mlp_bias=True)


def adapted():
    return get_peft_model(biased(), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def _train_with_and_without():
    matmul._MIN_ELEMENTS = 0
    configs = [{"zero": {"stage": stage}} for stage in (0, 2, 3)]
    configs += [{"activation_checkpointing": True, "zero": {"stage": 3}}, {"tensor": {"size": 2}}]
    for case in (Case(build, CASES["llama"].batch) for build in (biased, adapted)):
        for config in configs:
            found = []
            for is_ours in (False, True):
                with (
                    mock.patch.object(native.extension, "multiplies", lambda is_ours=is_ours: is_ours),
                    mock.patch.object(native.extension, "multiply", wraps=native.extension.multiply) as kernel,
                    engine_for(case, config={"precision": "bf16", **config}) as engine,
                ):
                    steps = [engine.train_step(*share(batch, engine)) for batch in case.batches((4, 3, 4))]
                assert kernel.called == is_ours
                found.append([number for step in steps for number in (step.loss, step.grad_norm)])
            assert found[1] == pytest.approx(found[0], rel=2**-8), config  # bf16's unit


def test_engines_train_as_on_torchs_matmul():
    run_ranks(2, _train_with_and_without)
