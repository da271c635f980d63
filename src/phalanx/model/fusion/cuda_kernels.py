"""SwiGLU, rotary embeddings and cross-entropy on CUDA, in Triton. Each computes in fp32 and rounds once.

The launchers take the arguments of their namesakes in the native extension, with tensors for addresses.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _CLASSES_PER_BLOCK = 2048, 8192


@triton.jit
def _indices(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_fp32(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address, mask).to(tl.float32)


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
    offsets = _indices(BLOCK)
    mask = offsets < numel
    x, factor = _load_fp32(gate + offsets, mask), _load_fp32(up + offsets, mask)
    sigmoid = tl.sigmoid(x)
    if gate_grad is None:
        tl.store(out + offsets, x * sigmoid * factor, mask)
    else:
        scaled_grad = _load_fp32(out + offsets, mask) * sigmoid
        tl.store(gate_grad + offsets, scaled_grad * factor * (1 + x * (1 - sigmoid)), mask)
        tl.store(up_grad + offsets, scaled_grad * x, mask)


def swiglu(gate: Tensor, up: Tensor, out: Tensor, gate_grad: Tensor | None, up_grad: Tensor | None, numel: int) -> None:
    """Runs forward, or backward if given `gate_grad` and `up_grad`. Then `out` holds the result's gradient."""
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
    mask = (head < total) & (column < HALF)
    offsets, angle = head * (2 * HALF) + column, head // HEADS % angles * (2 * HALF) + column
    first, second = _load_fp32(source + offsets, mask), _load_fp32(source + HALF + offsets, mask)
    to_first, to_second = -_load_fp32(sin + angle, mask), _load_fp32(sin + HALF + angle, mask)
    if TRANSPOSED:
        to_first, to_second = to_second, to_first
    tl.store(out + offsets, first * _load_fp32(cos + angle, mask) + second * to_first, mask)
    tl.store(out + HALF + offsets, second * _load_fp32(cos + HALF + angle, mask) + first * to_second, mask)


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
    label_logit = tl.load(logits + label).to(tl.float32)
    top, total = -3.4e38, 0.0  # finite, since a whole block may be -inf
    for start in range(0, CLASSES, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        x = tl.load(logits + offsets, offsets < CLASSES, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    tl.store(losses + row, tl.log(total) - (label_logit - top))
    if TRAINS:
        tl.debug_barrier()  # every thread has read the label's logit
        for start in range(0, CLASSES, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            probability = tl.exp(_load_fp32(logits + offsets, offsets < CLASSES) - top) * (1 / total)
            tl.store(logits + offsets, tl.where(offsets == label, probability - 1, probability), offsets < CLASSES)


def cross_entropy(logits: Tensor, labels: Tensor, losses: Tensor, rows: int, classes: int, trains: bool) -> None:
    _cross_entropy[(rows,)](logits, labels, losses, classes, trains, _CLASSES_PER_BLOCK, num_warps=16)
