"""Adam's one pass on CUDA, in Triton. Importing this module needs Triton, and its first launch a C compiler."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.runtime import moments
from phalanx.runtime.device import upload

_BLOCK = 2048  # elements in a program
_FIRST_FACTOR, _COLUMNS = tl.constexpr(9), tl.constexpr(18)  # of the table
_MIN_SLOTS = 32  # one compiled kernel serves up to this many slices
_ROUND = 16  # elements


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


@triton.jit
def _factor(row: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(row + _FIRST_FACTOR + index).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _elements(row: tl.tensor, index: tl.constexpr, MULTIPLE: tl.constexpr) -> tl.tensor:
    """Loads a length or an offset. The compiler uses wide loads and stores only if it knows that these are round."""
    return tl.load(row + index) // MULTIPLE * MULTIPLE


@triton.jit(do_not_specialize=["slices"])
def _adam(
    master: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    grad: tl.tensor,
    copy: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    slices: tl.tensor,
    device_scale: tl.tensor,
    SLOTS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The first six pointers are the first slice's. `launch` describes the table, in which a program finds its own."""
    program, slots = tl.program_id(0), tl.arange(0, SLOTS)
    first_programs = tl.load(table + slots * _COLUMNS, slots < slices, 2**31 - 1)
    row = table + (tl.sum((first_programs <= program).to(tl.int32)) - 1) * _COLUMNS
    counter, numel = tl.load(row + 1), _elements(row, 2, MULTIPLE)
    master += _elements(row, 3, MULTIPLE)
    exp_avg += _elements(row, 4, MULTIPLE)
    exp_avg_sq += _elements(row, 5, MULTIPLE)
    grad += _elements(row, 6, MULTIPLE)
    grad_scale, l2, decay, rest1 = _factor(row, 0), _factor(row, 1), _factor(row, 2), _factor(row, 3)
    beta2, rest2, step_size = _factor(row, 4), _factor(row, 5), _factor(row, 6)
    inverse_root, eps = _factor(row, 7), _factor(row, 8)
    if device_scale is not None:
        grad_scale = tl.load(device_scale)

    rows = (program - tl.load(row)) * ROWS + tl.arange(0, ROWS)[:, None]
    at = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = at < numel  # the rest of a last block is zeros, which leave its scales alone
    weight = tl.load(master + at, inside, 0)
    if grad_scale == grad_scale:
        slope = tl.load(grad + at, inside, 0).to(tl.float32) * grad_scale
        if l2 != 0:  # 0 * inf would be NaN
            slope += l2 * weight
        stored_mean, stored_square = tl.load(exp_avg + at, inside, 0), tl.load(exp_avg_sq + at, inside, 0)
        if scales is not None:
            own_scales = scales + tl.load(row + 8) + rows
            mean, square = _decode(stored_mean, stored_square, tl.load(own_scales, rows * WIDTH < numel, 0))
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
                tl.store(own_scales, new_scales, rows * WIDTH < numel)
            else:
                stored_mean, stored_square = _round_to_bf16(mean, mean_noise), _round_to_bf16(square, square_noise)
        tl.store(exp_avg + at, stored_mean, inside)
        tl.store(exp_avg_sq + at, stored_square, inside)
    if copy is not None:
        tl.store(copy + _elements(row, 7, MULTIPLE) + at, weight.to(copy.dtype.element_ty), inside)


def launch(parts: Sequence[Any], settings: Sequence[Any], grad_scale: float | Tensor) -> None:
    """Updates `AdamSlice`s of the same dtypes, each with its `AdamSettings`, in one launch.

    A table has a row for each: its first program, its counter, its length, the offsets of its six tensors from the
    first slice's, and the bits of its fp32 factors.
    """
    device_scale, host_scale = (grad_scale, 1.0) if isinstance(grad_scale, Tensor) else (None, grad_scale)
    firsts = _tensors_of(parts[0])
    origins = [(0, 1) if tensor is None else (tensor.data_ptr(), tensor.itemsize) for tensor in firsts]
    rows, programs, multiple = [], 0, _ROUND
    for part, own_settings in zip(parts, settings, strict=True):
        numel = part.master.numel()
        offsets = [
            0 if tensor is None else (tensor.data_ptr() - origin) // itemsize
            for tensor, (origin, itemsize) in zip(_tensors_of(part), origins, strict=True)
        ]
        rows.append([programs, part.counter % 2**32, numel, *offsets, *_factors(own_settings, part.step, host_scale)])
        programs, multiple = programs + triton.cdiv(numel, _BLOCK), math.gcd(multiple, numel, *offsets[:5])
    table = upload(torch.from_numpy(np.array(rows, np.int64)), firsts[0].device)
    width = _BLOCK if parts[0].scales is None else moments.BLOCK
    constants = max(triton.next_power_of_2(len(rows)), _MIN_SLOTS), _ROUND if multiple == _ROUND else 1
    _adam[(programs,)](*firsts, table, len(rows), device_scale, *constants, _BLOCK // width, width, num_warps=8)


def _tensors_of(part: Any) -> tuple[Any, ...]:
    return part.master, part.exp_avg, part.exp_avg_sq, part.grad, part.copy, part.scales


@lru_cache(maxsize=64)
def _factors(settings: Any, step: int, grad_scale: float) -> list[int]:
    """Computes the factors in float64, and returns the bits of their nearest fp32 values."""
    lr, decay = settings.lr, settings.weight_decay
    factors = (
        grad_scale,
        *((0, 1 - lr * decay) if settings.decoupled else (decay, 1)),
        1 - settings.beta1,
        settings.beta2,
        1 - settings.beta2,
        lr / (1 - settings.beta1**step),
        (1 - settings.beta2**step) ** -0.5,
        settings.eps,
    )
    return np.array(factors, np.float32).view(np.int32).tolist()
