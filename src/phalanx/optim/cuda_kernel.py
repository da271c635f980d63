"""Adam's one pass on CUDA, in Triton. Importing this module needs Triton, and its first launch a C compiler."""

from typing import Any

import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit
def _adam(
    master: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    grad: tl.tensor,
    copy: tl.tensor,
    numel: tl.tensor,
    grad_scale: tl.tensor,
    l2: tl.tensor,
    decay: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    step_size: tl.tensor,
    inverse_root: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    weight = tl.load(master + at, inside)
    slope = tl.load(grad + at, inside).to(tl.float32) * grad_scale
    if l2 != 0:  # 0 * inf would be NaN
        slope += l2 * weight
    mean = tl.load(exp_avg + at, inside)
    mean += rest1 * (slope - mean)
    square = beta2 * tl.load(exp_avg_sq + at, inside) + rest2 * slope * slope
    weight = decay * weight - step_size * tl.div_rn(mean, tl.sqrt_rn(square) * inverse_root + eps)
    tl.store(master + at, weight, inside)
    tl.store(exp_avg + at, mean, inside)
    tl.store(exp_avg_sq + at, square, inside)
    if copy is not None:
        tl.store(copy + at, weight.to(copy.dtype.element_ty), inside)


def launch(part: Any, settings: Any, grad_scale: float) -> None:
    """Updates an `AdamSlice` with its `AdamSettings`. The factors are computed here, in float64."""
    numel, lr, decay = part.master.numel(), settings.lr, settings.weight_decay
    factors = (
        grad_scale,
        *((0, 1 - lr * decay) if settings.decoupled else (decay, 1)),
        1 - settings.beta1,
        settings.beta2,
        1 - settings.beta2,
        lr / (1 - settings.beta1**part.step),
        (1 - settings.beta2**part.step) ** -0.5,
        settings.eps,
    )
    tensors = part.master, part.exp_avg, part.exp_avg_sq, part.grad, part.copy
    _adam[(-(-numel // _BLOCK),)](*tensors, numel, *map(float, factors), _BLOCK, num_warps=8)
