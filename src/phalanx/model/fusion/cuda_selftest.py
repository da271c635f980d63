"""Compares the Triton kernels with torch's formulas, so that a GPU or a compiler that gets them wrong is found."""

from typing import Any

import torch
from torch.nn import functional
from torch.testing import assert_close


def self_test(kernels: Any, device: torch.device) -> None:
    values = torch.arange(4 * 192, dtype=torch.float32, device=device).sin().view(4, 2, 3, 32)
    (x, y, grad, angles), (out, other) = values, torch.zeros_like(values[:2])
    kernels.swiglu(x, y, out, None, None, 6, 32, 32)
    assert_close(out, functional.silu(x) * y)
    kernels.swiglu(x, y, grad, out, other, 6, 32, 32)
    assert_close((out, other), (torch.ops.aten.silu_backward(grad * y, x), grad * functional.silu(x)))

    weight, weight_grad = angles[0, 0], x.new_zeros(32)
    kernels.rms_norm(x, y, weight, out, other, 6, 32, 0.1)
    inverse = (other.square().mean(-1, keepdim=True) + 0.1).rsqrt()
    assert_close((out, other), (other * inverse * weight, x + y))
    kernels.rms_norm_backward(other, y, weight, grad, out, weight_grad, 6, 32, 0.1)
    along = (grad * weight * other).mean(-1, keepdim=True) * inverse**2
    assert_close(
        (out, weight_grad), ((grad * weight - other * along) * inverse + y, (grad * other * inverse).sum((0, 1)))
    )

    cos, sin = angles[:, :2].contiguous()  # of two positions, for three heads
    signed = torch.cat([-sin[:, None, :16], sin[:, None, 16:]], -1)
    for transposed, rotated in ((False, x.roll(16, -1) * signed), (True, (x * signed).roll(16, -1))):
        kernels.rotate(x, cos, sin, out, 2, 2, 3, 32, transposed)
        assert_close(out, x * cos[:, None] + rotated)

    logits, labels, losses = x.view(6, 32), torch.arange(6, device=device), x.new_zeros(6)
    expected = -logits.log_softmax(1).diagonal(), logits.softmax(1) - functional.one_hot(labels, 32)
    kernels.cross_entropy(logits, labels, losses, 6, 32, True)
    assert_close((losses, logits), expected)
