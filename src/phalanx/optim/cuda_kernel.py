"""Adam's one pass on CUDA, in Triton. Importing this module needs Triton, and its first launch a C compiler."""

from typing import Any

import triton
import triton.language as tl

from phalanx.runtime import moments

_BLOCK = 2048  # elements in a program


@triton.jit
def _with_exponent(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _levels_up_to(bits: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return -(-bits >> shift)


@triton.jit
def _decode(mean_codes: tl.tensor, square_codes: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This and `_encode` follow `runtime/moments.py`. Each row is a block."""
    codes = square_codes.to(tl.int32)
    bits = tl.where(codes == 0, 0, (codes + (scales >> 16) - 1) << (16 + (scales >> 8 & 0xFF)))
    mean = mean_codes.to(tl.float32) * _with_exponent(scales & 0xFF) * _with_exponent((bits >> 24) + 63)
    return mean, bits.to(tl.float32, bitcast=True)


@triton.jit
def _encode(
    mean: tl.tensor, square: tl.tensor, mean_noise: tl.tensor, square_noise: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    bits = tl.minimum(square.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F000000)
    high = tl.max(bits, 1, keep_dims=True)
    low = tl.min(tl.where(bits == 0, high, bits), 1, keep_dims=True)
    shift = tl.full(high.shape, 16, tl.int32)
    for finer in tl.static_range(16, 20):
        shift += (_levels_up_to(high, finer) - (low >> finer) > 254).to(tl.int32)
    base = tl.maximum(tl.maximum(low >> shift, _levels_up_to(high, shift) - 254), 1)
    level = tl.maximum((bits + (square_noise << (shift - 16))) >> shift, base)

    ratio = (mean * _with_exponent(191 - (level >> (24 - shift)))).to(tl.int32, bitcast=True)
    size = tl.where(bits == 0, 0, tl.minimum(ratio & 0x7FFFFFFF, 163 << 23 | 0x7E0000))
    exponent = tl.maximum(((tl.max(size, 1, keep_dims=True) + 0x1FFFF) >> 23) - 6, 97)
    fixed_point = (size.to(tl.float32, bitcast=True) * _with_exponent(270 - exponent)).to(tl.int32)
    mean_codes = (tl.where(ratio < 0, -fixed_point, fixed_point) + mean_noise) >> 16
    square_codes = tl.where(bits == 0, 0, level - base + 1)
    return mean_codes.to(tl.int8), square_codes.to(tl.uint8), base << 16 | (shift - 16) << 8 | exponent


@triton.jit
def _round_to_bf16(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    rounded = ((values.to(tl.int32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(values != values, values, rounded).to(tl.bfloat16)


@triton.jit
def _rounding_noise(counters: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = counters.to(tl.uint32)
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    x = x ^ x >> 16
    return (x & 0xFFFF).to(tl.int32), (x >> 16).to(tl.int32)


@triton.jit(do_not_specialize=["counter"])
def _adam(
    master: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    grad: tl.tensor,
    copy: tl.tensor,
    scales: tl.tensor,
    counter: tl.tensor,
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
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = at < numel  # the rest of a last block is zeros, which leave its scales alone
    weight = tl.load(master + at, inside, 0)
    slope = tl.load(grad + at, inside, 0).to(tl.float32) * grad_scale
    if l2 != 0:  # 0 * inf would be NaN
        slope += l2 * weight
    stored_mean, stored_square = tl.load(exp_avg + at, inside, 0), tl.load(exp_avg_sq + at, inside, 0)
    if scales is not None:
        mean, square = _decode(stored_mean, stored_square, tl.load(scales + rows, rows * WIDTH < numel, 0))
    else:
        mean, square = stored_mean.to(tl.float32), stored_square.to(tl.float32)
    mean += rest1 * (slope - mean)
    square = beta2 * square + rest2 * slope * slope
    weight = decay * weight - step_size * tl.div_rn(mean, tl.sqrt_rn(square) * inverse_root + eps)
    tl.store(master + at, weight, inside)
    if exp_avg.dtype.element_ty == tl.float32:
        stored_mean, stored_square = mean, square
    else:
        mean_noise, square_noise = _rounding_noise(at + counter)
        if scales is not None:
            stored_mean, stored_square, new_scales = _encode(mean, square, mean_noise, square_noise)
            tl.store(scales + rows, new_scales, rows * WIDTH < numel)
        else:
            stored_mean, stored_square = _round_to_bf16(mean, mean_noise), _round_to_bf16(square, square_noise)
    tl.store(exp_avg + at, stored_mean, inside)
    tl.store(exp_avg_sq + at, stored_square, inside)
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
    tensors = part.master, part.exp_avg, part.exp_avg_sq, part.grad, part.copy, part.scales
    counter = (part.counter + 2**31) % 2**32 - 2**31  # always an int32, so that one compiled kernel serves
    width = _BLOCK if part.scales is None else moments.BLOCK
    _adam[(-(-numel // _BLOCK),)](*tensors, counter, numel, *map(float, factors), _BLOCK // width, width, num_warps=8)
