"""The gate, rotary positions and cross-entropy on CUDA, in Triton. Each computes in fp32 and rounds once.

The launchers take the arguments of their namesakes in the native extension, with tensors for addresses.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _CLASSES_A_BLOCK = 2048, 8192


@triton.jit
def _indices(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _wide(address: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(address, inside).to(tl.float32)


@triton.jit
def _swiglu(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    numel: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = _indices(BLOCK)
    inside = at < numel
    x, factor = _wide(gate + at, inside), _wide(up + at, inside)
    opening = tl.sigmoid(x)
    if gate_grad is None:
        tl.store(out + at, x * opening * factor, inside)
    else:
        pull = _wide(out + at, inside) * opening
        tl.store(gate_grad + at, pull * factor * (1 + x * (1 - opening)), inside)
        tl.store(up_grad + at, pull * x, inside)


def swiglu(gate: Tensor, up: Tensor, out: Tensor, gate_grad: Tensor | None, up_grad: Tensor | None, numel: int) -> None:
    """With places for the gradients, `out` holds the result's gradient."""
    _swiglu[(triton.cdiv(numel, _BLOCK),)](gate, up, out, gate_grad, up_grad, numel, _BLOCK, num_warps=8)


@triton.jit(do_not_specialize=["total", "angles"])
def _rotate(
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column = _indices(ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (head < total) & (column < HALF)
    at, angle = head * (2 * HALF) + column, head // HEADS % angles * (2 * HALF) + column
    first, second = _wide(source + at, inside), _wide(source + HALF + at, inside)
    to_first, to_second = -_wide(sin + angle, inside), _wide(sin + HALF + angle, inside)
    if TRANSPOSED:
        to_first, to_second = to_second, to_first
    tl.store(out + at, first * _wide(cos + angle, inside) + second * to_first, inside)
    tl.store(out + HALF + at, second * _wide(cos + HALF + angle, inside) + first * to_second, inside)


def rotate(
    source: Tensor,
    cos: Tensor,
    sin: Tensor,
    out: Tensor,
    positions: int,
    angles: int,
    heads: int,
    width: int,
    transposed: bool,
) -> None:
    columns = triton.next_power_of_2(width // 2)
    total, rows = positions * heads, max(_BLOCK // 2 // columns, 1)
    sizes = total, angles, heads, width // 2, transposed, rows, columns
    _rotate[(triton.cdiv(total, rows),)](source, cos, sin, out, *sizes)


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    CLASSES: tl.constexpr,
    TRAINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * CLASSES
    label = tl.load(labels + row)
    chosen = tl.load(logits + label).to(tl.float32)
    top, total = -3.4e38, 0.0  # finite, since a whole block may be -inf
    for start in range(0, CLASSES, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at, at < CLASSES, float("-inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
    tl.store(losses + row, tl.log(total) - (chosen - top))
    if TRAINS:
        tl.debug_barrier()  # every thread has read the label's logit
        for start in range(0, CLASSES, BLOCK):
            at = start + tl.arange(0, BLOCK)
            share = tl.exp(_wide(logits + at, at < CLASSES) - top) * (1 / total)
            tl.store(logits + at, tl.where(at == label, share - 1, share), at < CLASSES)


def cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, rows: int, classes: int, trains: bool) -> None:
    _cross_entropy[(rows,)](logits, labels, losses, classes, trains, _CLASSES_A_BLOCK, num_warps=16)
