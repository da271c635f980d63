"""RMSNorm, SwiGLU, rotary embeddings and cross-entropy on CUDA, in Triton. Each computes in fp32 and rounds once.

The launchers take the arguments of their namesakes in the native extension, with tensors for addresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _CLASSES_PER_BLOCK = 2048, 8192
_NORM_PROGRAMS = 512  # in backward, each has a partial sum of the weight's gradient


@triton.jit
def _indices(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_fp32(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address, mask).to(tl.float32)


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(hidden + offsets, mask, 0).to(tl.float32)
    if addend is not None:  # the norm is of the rounded sum, as in the model's own code
        rounded = (x + tl.load(addend + offsets, mask, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        x = rounded.to(tl.float32)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * _load_fp32(weight + columns, mask), mask)


def rms_norm(
    hidden: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    out: Tensor,
    total: Tensor | None,
    rows: int,
    width: int,
    eps: float,
) -> None:
    block = triton.next_power_of_2(width)
    _rms_norm[(rows,)](hidden, addend, weight, out, total, float(eps), width, block, num_warps=_warps_for(block))


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    hidden: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask, row = columns < WIDTH, tl.program_id(0).to(tl.int64)
    scale, weight_grad = tl.load(weight + columns, mask, 0).to(tl.float32), tl.zeros([BLOCK], tl.float32)
    while row < rows:
        offsets = row * WIDTH + columns
        x, out_grad = tl.load(hidden + offsets, mask, 0).to(tl.float32), tl.load(grad + offsets, mask, 0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        term = out_grad * (x * inverse)
        weight_grad += term
        x_grad = (out_grad * scale - x * (tl.sum(term * scale) / WIDTH * inverse)) * inverse
        if addend is not None:
            x_grad += _load_fp32(addend + offsets, mask)
        tl.store(out + offsets, x_grad, mask)
        row += tl.num_programs(0)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + columns, weight_grad, mask)


@triton.jit(do_not_specialize=["count"])
def _add_rows(
    rows: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.arange(0, ROWS)[:, None], _indices(COLUMNS)
    terms = tl.load(rows + row * WIDTH + columns[None, :], (row < count) & (columns[None, :] < WIDTH), 0)
    tl.store(out + columns, tl.sum(terms, 0), columns < WIDTH)


def rms_norm_backward(
    hidden: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    grad: Tensor,
    out: Tensor,
    weight_grad: Tensor | None,
    rows: int,
    width: int,
    eps: float,
) -> None:
    """Writes the input's gradient plus any `addend` to `out`. No sum is atomic, so a run can be repeated."""
    block, programs = triton.next_power_of_2(width), min(rows, _NORM_PROGRAMS)
    sums = None if weight_grad is None else hidden.new_empty(programs, width, dtype=torch.float32)
    arguments = hidden, addend, weight, grad, out, sums, rows, float(eps), width, block
    _rms_norm_backward[(programs,)](*arguments, num_warps=_warps_for(block))
    if weight_grad is not None:
        _add_rows[(triton.cdiv(width, 16),)](sums, weight_grad, programs, width, _NORM_PROGRAMS, 16, num_warps=8)


def _warps_for(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _swiglu(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    row, columns = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, dense, mask = row * stride + columns, row * width + columns, columns < width
    x, factor = _load_fp32(gate + offsets, mask), _load_fp32(up + offsets, mask)
    sigmoid = tl.sigmoid(x)
    if gate_grad is None:
        tl.store(out + dense, x * sigmoid * factor, mask)
    else:
        scaled_grad = _load_fp32(out + dense, mask) * sigmoid
        tl.store(gate_grad + offsets, scaled_grad * factor * (1 + x * (1 - sigmoid)), mask)
        tl.store(up_grad + offsets, scaled_grad * x, mask)


def swiglu(
    gate: Tensor,
    up: Tensor,
    out: Tensor,
    gate_grad: Tensor | None,
    up_grad: Tensor | None,
    rows: int,
    width: int,
    stride: int,
) -> None:
    """Runs forward, or backward if given `gate_grad` and `up_grad`. Then `out` holds the result's gradient.

    `out` is dense, and the rows of the others are `stride` apart.
    """
    programs = rows * triton.cdiv(width, _BLOCK)
    _swiglu[(programs,)](gate, up, out, gate_grad, up_grad, width, stride, _BLOCK, num_warps=8)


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
