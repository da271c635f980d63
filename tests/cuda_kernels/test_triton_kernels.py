"""Every Triton kernel compiles for current GPUs, and agrees with torch in Triton's interpreter.

A new kernel needs an entry in `KERNELS`.
"""

import importlib.util
import math
import re
from itertools import product
from unittest import mock

import pytest
import torch
from cuda_kernels import without_a_gpu
from torch.nn import functional
from torch.testing import assert_close

from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.runtime import moments

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton, which is for Linux")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NON_FINITE = [math.inf, -math.inf, math.nan]
CANARY = 7.0


def layers():
    return importlib.import_module("phalanx.model.fusion.cuda_kernels")


def adam(part, settings, scale):
    importlib.import_module("phalanx.optim.cuda_kernel").launch([part], [settings], scale)


class Canaries:
    """Makes tensors at an odd address, between values that must survive."""

    def __init__(self):
        self._canaries = []

    def around(self, values):
        whole = torch.full((values.numel() + 4099,), CANARY, dtype=values.dtype)
        self._canaries += [whole[:3], whole[3 + values.numel() :]]
        return whole[3 : 3 + values.numel()].view(values.shape).copy_(values)

    def assert_intact(self):
        assert all(canary.eq(CANARY).all() for canary in self._canaries)


def assert_rounded_once(found, exact):
    """A 16-bit result is within half a unit in the last place of the fp64 one, plus fp32's own error."""
    half_a_unit = torch.finfo(found.dtype).eps / 2
    exact = torch.where(exact.to(found.dtype).isinf(), exact * math.inf, exact)
    assert_close(found.double(), exact, rtol=half_a_unit + 2e-6, atol=2e-6, equal_nan=True)


# The launches to compile, with an 8B model's sizes. The compiler sees only the tensors' types and alignment.


def launch_swiglu(dtype):
    x = torch.zeros(16, dtype=dtype)
    layers().swiglu(x, x, x, None, None, 8192, 14336, 2 * 14336)
    layers().swiglu(x, x, x, x, x, 1, 2**32 + 1, 2**32 + 1)


def launch_rms_norm(dtype):
    x = torch.zeros(16, dtype=dtype)
    layers().rms_norm(x, x, x, x, x, 8192, 4096, 1e-5)
    layers().rms_norm(x, None, x, x, None, 1, 576, 1e-5)


def launch_rms_norm_backward(dtype):
    x = torch.zeros(16, dtype=dtype)
    layers().rms_norm_backward(x, x, x, x, x, x, 8192, 4096, 1e-5)
    layers().rms_norm_backward(x, None, x, x, x, None, 1, 576, 1e-5)


def launch_rotate(dtype):
    x = torch.zeros(16, dtype=dtype)
    layers().rotate(x, x, x, x, 8192, 8192, 32, 128, False)
    layers().rotate(x, x, x, x, 1, 1, 3, 80, True)


def launch_cross_entropy(dtype):
    tensors = torch.zeros(16, dtype=dtype), torch.zeros(16, dtype=torch.long), torch.zeros(16)
    layers().cross_entropy(*tensors, 2048, 128256, True)
    layers().cross_entropy(*tensors, 1, 50257, False)


def launch_adam(dtype):
    """Gradients come in the type of the copy, or in fp32."""
    wide, narrow = torch.zeros(32), torch.zeros(32, dtype=dtype)
    for grad, copy in [(narrow, None), (narrow, narrow), (wide, narrow)]:
        adam(AdamSlice(wide, wide, wide, grad, copy, 1), AdamSettings(1e-3, 0.9, 0.99, 1e-8, 0.1, True), 1.0)
    for mean, square, scales in [(wide.bfloat16(), wide.bfloat16(), None), moments.encode(wide, wide)]:
        part = AdamSlice(wide, mean, square, narrow, None, 1, scales, 2**32 - 1)
        adam(part, AdamSettings(1e-3, 0.9, 0.99, 1e-8, 0.1, True), 1.0)


# The comparisons with torch


def compare_swiglu(dtype):
    torch.manual_seed(0)
    extremes = torch.tensor([*NON_FINITE, 0.0, 1.0, 200.0, -200.0, 6e4])
    inputs = [torch.randn(3, numel) * 2 for numel in (1, 2047, 2048, 4099)]
    for values in [*inputs, torch.cartesian_prod(extremes, extremes[[0, 2, 3, 4]], extremes[[0, 2, 3, 4]]).T]:
        canaries = Canaries()
        gate, up, grad = map(canaries.around, values.to(dtype))
        out, gate_grad, up_grad = (canaries.around(torch.zeros_like(gate)) for _ in range(3))
        layers().swiglu(gate, up, out, None, None, 1, len(gate), len(gate))
        layers().swiglu(gate, up, grad, gate_grad, up_grad, 1, len(gate), len(gate))
        wide = gate.float().requires_grad_(), up.float().requires_grad_()  # where the sigmoid underflows as ours does
        expected = functional.silu(wide[0]) * wide[1]
        for found, exact in zip(
            (out, gate_grad, up_grad), (expected, *torch.autograd.grad(expected, wide, grad.float())), strict=True
        ):
            assert_rounded_once(found, exact.detach().double())
        canaries.assert_intact()
    for rows, width in ((3, 5), (2, 2049)):
        canaries = Canaries()
        both, grad = (canaries.around(torch.randn(rows, count * width).to(dtype)) for count in (2, 1))
        out, both_grad = (canaries.around(torch.zeros_like(each)) for each in (grad, both))
        layers().swiglu(*both.chunk(2, 1), out, None, None, rows, width, 2 * width)
        layers().swiglu(*both.chunk(2, 1), grad, *both_grad.chunk(2, 1), rows, width, 2 * width)
        expected, transpose = torch.func.vjp(
            lambda x: functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], both.double()
        )
        assert_rounded_once(out, expected)
        assert_rounded_once(both_grad, transpose(grad.double())[0])
        canaries.assert_intact()


def exact_norm(hidden, weight):
    return functional.rms_norm(hidden, weight.shape, weight, 0.01)


def compare_rms_norm(dtype):
    torch.manual_seed(0)
    for (rows, width), adds in product(((1, 1), (3, 64), (2, 577)), (False, True)):
        canaries = Canaries()
        hidden, addend, out, total = map(canaries.around, torch.randn(4, rows, width).to(dtype))
        weight, hidden[-1, -1] = canaries.around(torch.randn(width).to(dtype)), math.inf if rows == 3 else 1
        layers().rms_norm(hidden, addend if adds else None, weight, out, total if adds else None, rows, width, 0.01)
        if adds:
            assert_close(total, hidden + addend, rtol=0, atol=0)
        assert_rounded_once(out, exact_norm((total if adds else hidden).double(), weight.double()))
        canaries.assert_intact()


def compare_rms_norm_backward(dtype):
    torch.manual_seed(0)
    for (rows, width), adds in product(((1, 1), (3, 64), (9, 77)), (False, True)):
        canaries = Canaries()
        hidden, addend, grad, out = map(canaries.around, torch.randn(4, rows, width).to(dtype))
        weight, weight_grad = map(canaries.around, torch.randn(2, width).to(dtype))
        with mock.patch.object(layers(), "_NORM_PROGRAMS", 4):  # so that a program has several rows
            given = hidden, addend if adds else None, weight, grad, out, weight_grad if adds else None
            layers().rms_norm_backward(*given, rows, width, 0.01)
        exact = torch.func.vjp(exact_norm, hidden.double(), weight.double())[1](grad.double())
        assert_rounded_once(out, exact[0] + adds * addend.double())
        if adds:
            assert_rounded_once(weight_grad, exact[1])
        canaries.assert_intact()


def compare_rotate(dtype):
    torch.manual_seed(0)
    shapes = [(1, 1, 1, 2), (2, 5, 3, 80), (3, 7, 4, 128), (2, 2, 1, 4100)]  # samples, positions, heads, width
    for shape, shares_angles in product(shapes, (False, True)):
        (samples, length, heads, width), canaries = shape, Canaries()
        source = canaries.around(torch.randn(shape).to(dtype))
        source[-1, -1, -1, -1], source[0, length // 2, 0, 0] = math.inf, math.nan
        cos, sin = torch.randn(2, 1 if shares_angles else samples, length, 1, width).to(dtype)

        def rotate(x, cos=cos, sin=sin):
            first, second = x.chunk(2, -1)
            return x * cos.double() + torch.cat([-second, first], -1) * sin.double()

        forward, transpose = torch.func.vjp(rotate, source.double())
        for transposed, exact in ((False, forward), (True, transpose(source.double())[0])):
            out = canaries.around(torch.zeros_like(source))
            layers().rotate(source, cos, sin, out, samples * length, len(cos) * length, heads, width, transposed)
            assert_rounded_once(out, exact)
        canaries.assert_intact()


def compare_cross_entropy(dtype):
    torch.manual_seed(0)
    for classes, trains in product((1, 33, 8192, 8193, 20_011), (False, True)):
        canaries, values, labels = Canaries(), torch.randn(8, classes) * 3, torch.randint(classes, (8,))
        labels[:2], labels[2] = classes - 1, 0
        values[0, : classes - 1] = -math.inf  # whole blocks of classes that are masked out
        values[2] += 1e4
        values[3] -= 1e4
        values[4, classes // 2], values[5, -1], values[6, labels[6]] = math.nan, math.inf, -math.inf
        logits, losses = canaries.around(values.to(dtype)), canaries.around(torch.zeros(8))
        wide = logits.double().requires_grad_()
        layers().cross_entropy(logits, labels, losses, 8, classes, trains)
        expected = functional.cross_entropy(wide, labels, reduction="none")
        assert_rounded_once(losses, expected.detach())
        assert_rounded_once(logits, torch.autograd.grad(expected.sum(), wide)[0] if trains else wide.detach())
        canaries.assert_intact()


def compare_adam(dtype):
    torch.manual_seed(0)
    decays = [(0.0, False), (0.1, False), (0.1, True)]
    forms = [(1, dtype, None), (2048, torch.float32, dtype), (4099, dtype, dtype)]
    for (decay, decoupled), (numel, grad_type, copy_type) in product(decays, forms):
        canaries, weight = Canaries(), torch.randn(numel)
        weight[1:4] = torch.tensor(NON_FINITE)[: numel - 1]
        types = torch.float32, torch.float32, grad_type, copy_type
        rest = [each and canaries.around(torch.zeros(numel, dtype=each)) for each in types]
        part = AdamSlice(canaries.around(weight), *rest, 0)
        reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)([weight], 1e-2, (0.9, 0.99), 1e-6, decay)
        for scale in (1.0, 0.37):
            part.step += 1
            part.grad.normal_().copysign_(weight)  # so that the L2 term cannot cancel it and magnify a rounding
            if part.step == 2:
                part.grad[4:7] = torch.tensor(NON_FINITE)[: numel - 1]
            weight.grad, before = part.grad.float() * scale, part.grad.clone()
            adam(part, AdamSettings(1e-2, 0.9, 0.99, 1e-6, decay, decoupled), scale)
            reference.step()
            state = reference.state[weight]
            found, expected = (
                (part.master, part.exp_avg, part.exp_avg_sq),
                (weight, state["exp_avg"], state["exp_avg_sq"]),
            )
            assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
            assert_close(part.grad, before, rtol=0, atol=0, equal_nan=True)
            if copy_type:
                assert_close(part.copy, part.master.to(copy_type), rtol=0, atol=0, equal_nan=True)
        canaries.assert_intact()
    compare_adam_with_narrow_moments(dtype)


def compare_adam_with_narrow_moments(dtype):
    """The native kernel is the reference. Betas of one half and short gradients leave no room to round otherwise."""
    settings = AdamSettings(1e-2, 0.5, 0.5, 1e-8, 0.1, True)
    for numel, is_int8 in product((1, 2048, 4099), (False, True)):
        canaries, zeros = Canaries(), torch.zeros(numel)
        stored = moments.encode(zeros, zeros) if is_int8 else (zeros.bfloat16(), zeros.bfloat16(), None)
        tensors = torch.randn(numel), *stored[:2], zeros.to(dtype), zeros.to(dtype)
        ours, native = (
            AdamSlice(*map(canaries.around, tensors), 0, canaries.around(stored[2]) if is_int8 else None) for _ in "12"
        )
        for decades, counter in ((1, 1), (4, 2**31 - 5), (12, 2**32 - 5)):
            grad = torch.randn(numel) * 10 ** (torch.rand(numel) * -decades) * (torch.rand(numel) > 0.1)
            for part in (ours, native):
                part.step, part.counter = part.step + 1, counter
                part.grad.copy_(grad.bfloat16())
            adam(ours, settings, 0.5)
            adam_update([native], settings, 0.5)
            assert_close(ours.master, native.master, rtol=1e-6, atol=1e-6)
            for name in ("exp_avg", "exp_avg_sq", "scales"):
                assert_close(getattr(ours, name), getattr(native, name), rtol=0, atol=0)
        canaries.assert_intact()


KERNELS = {
    "_rms_norm": (launch_rms_norm, compare_rms_norm),
    "_rms_norm_backward": (launch_rms_norm_backward, compare_rms_norm_backward),
    "_swiglu": (launch_swiglu, compare_swiglu),
    "_rotate": (launch_rotate, compare_rotate),
    "_cross_entropy": (launch_cross_entropy, compare_cross_entropy),
    "_adam": (launch_adam, compare_adam),
}
FOLLOWED_BY = {"_rms_norm_backward": {"_add_rows"}}  # in the same launcher


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    with without_a_gpu.worker(without_a_gpu.use_the_compiler, tmp_path_factory.mktemp("triton")) as call:
        yield call


@pytest.fixture(scope="module")
def interpreter():
    with without_a_gpu.worker(without_a_gpu.use_the_interpreter) as call:
        yield call


def test_every_kernel_of_the_package_is_listed(compiler):
    assert compiler(without_a_gpu.kernels_of_the_package) == set(KERNELS).union(*FOLLOWED_BY.values())


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles(name, capability, compiler):
    for dtype in DTYPES:
        kernels = compiler(without_a_gpu.compile_launches, capability, KERNELS[name][0], dtype)
        assert {kernel.name for kernel in kernels} == {name, *FOLLOWED_BY.get(name, ())}
        assert all(kernel.cubin_bytes and f".target sm_{capability}" in kernel.ptx for kernel in kernels)
        roundings = {mode for kernel in kernels for mode in re.findall(r"cvt\.(\w+)\.b?f16(?:x2)?\.f32", kernel.ptx)}
        narrows = dtype != torch.float32 or name == "_adam"  # whose moments may be bf16
        assert roundings == ({"rn"} if narrows else set())  # which the interpreter is made to do too


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_torch(name, dtype, interpreter):
    assert interpreter(without_a_gpu.kernels_launched_by, KERNELS[name][1], dtype) == {name, *FOLLOWED_BY.get(name, ())}
