"""Compares a kernel's result and gradients with a reference in float64."""

import pytest
import torch

from phalanx.model.fusion.dispatch import has_kernels
from phalanx.runtime import native

VARIANTS = native.extension.variants() if has_kernels() else []
# Of a whole result's norm. A narrow dtype allows for three roundings, of half a unit in the last place each.
ERRORS = {torch.float32: 3e-6, torch.bfloat16: 3 * 2**-9, torch.float16: 3 * 2**-12}
each_dtype = pytest.mark.parametrize("dtype", ERRORS, ids=str)


def with_gradients(function, inputs, grad):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def assert_computes(function, reference, *inputs, or_as_well_as_torch=False):
    grad = torch.randn_like(inputs[0])
    expected = with_gradients(reference, [each.double() for each in inputs], grad)
    torchs = with_gradients(reference, inputs, grad) if or_as_well_as_torch else expected
    for actual, exact, theirs in zip(with_gradients(function, inputs, grad), expected, torchs, strict=True):
        assert actual.dtype == inputs[0].dtype
        assert (actual - exact).norm() <= max(ERRORS[actual.dtype] * exact.norm(), (theirs - exact).norm())


@pytest.fixture(name="device", params=[*VARIANTS, "unbuilt", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    if request.param == "unbuilt":
        monkeypatch.setattr(native, "extension", None)
    elif request.param in VARIANTS:
        native.extension.use_variant(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    torch.set_num_threads(threads)
    if request.param in VARIANTS:
        native.extension.use_variant(VARIANTS[0])
