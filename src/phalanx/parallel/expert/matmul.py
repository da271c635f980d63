"""Grouped matmuls, in which consecutive groups of rows each have a matrix of their own.

torch's kernel serves bf16 on the GPUs that have one. Elsewhere it would read the groups' sizes back from the device and
loop over them, so we loop over the sizes that the host already has.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.model.fusion.matmul import has_bf16_matmul, matmul_bf16
from phalanx.parallel.expert.selection import Selection
from phalanx.runtime.device import HOST, has_fast_bf16
from phalanx.runtime.torch_private import grouped_mm

ALIGNMENT = 8  # the kernel needs rows of a multiple of 16 bytes


class Groups(NamedTuple):
    sizes: Sequence[int]
    ends: Tensor  # on the device, in int32


class Stack(NamedTuple):
    """A matrix for each group. Its values are read again in backward, so that no gathered or widened copy is kept."""

    leaf: Tensor  # which gets the gradient
    read: Callable[[], Tensor]
    is_transposed: bool = False  # whether it is [groups, inputs, outputs]

    def matrices(self) -> Tensor:
        return self.read() if self.is_transposed else self.read().mT


def grouped_linear(x: Tensor, stack: Stack, groups: Groups, selection: Selection | None = None) -> Tensor:
    """With a `selection`, it multiplies the expanded rows, and keeps only `x` for backward."""
    return _GroupedLinear.apply(x, stack.leaf, stack, groups, selection)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, stack: Stack, groups: Groups, selection: Selection | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.stack, ctx.groups, ctx.selection = stack, groups, selection
        return _products(selection.expand(x) if selection else x.detach(), stack.matrices(), groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), grad, stack, selection = ctx.saved_tensors, grads[0].contiguous(), ctx.stack, ctx.selection
        x_grad, stack_grad = _products(grad, stack.matrices().mT, ctx.groups), None
        if selection:
            x_grad = selection.collapse(x_grad)
        if x is not None:
            x = selection.expand(x) if selection else x
            left, right = (x, grad) if stack.is_transposed else (grad, x)
            stack_grad = _outer_sums(left, right, ctx.groups)
        return x_grad, stack_grad, None, None, None


def _products(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """[rows, inputs] and [groups, inputs, outputs] -> [rows, outputs]"""
    if _has_kernel(rows, *matrices.shape[1:]):
        return grouped_mm(rows.contiguous(), matrices, groups.ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    parts = zip(groups.sizes, rows.split(groups.sizes), matrices, out.split(groups.sizes), strict=True)
    _multiply(((part, matrix, place) for size, part, matrix, place in parts if size), like=out)
    return out


def _outer_sums(left: Tensor, right: Tensor, groups: Groups) -> Tensor:
    """[rows, m] and [rows, n] -> [groups, m, n]"""
    if _has_kernel(left, left.shape[1], right.shape[1]):
        out = grouped_mm(left.contiguous().T, right.contiguous(), groups.ends)
    else:
        out = left.new_empty(len(groups.sizes), left.shape[1], right.shape[1])
        parts = zip(groups.sizes, left.split(groups.sizes), right.split(groups.sizes), out, strict=True)
        _multiply(((one.T, other, place) for size, one, other, place in parts if size), like=out)
    for group in (group for group, size in enumerate(groups.sizes) if not size):
        out[group].zero_()
    return out


def _multiply(products: Iterable[tuple[Tensor, Tensor, Tensor]], *, like: Tensor) -> None:
    """Writes `left @ right` to each place. A CPU without bf16 does it in fp32, even for an expert with one token."""
    widens = like.is_cpu and like.dtype == torch.bfloat16 and not (has_bf16_matmul() or has_fast_bf16(HOST))
    for left, right, place in products:
        if widens:
            place.copy_(left.float() @ right.float())
        else:
            matmul_bf16(left, right, out=place)


def _has_kernel(rows: Tensor, *widths: int) -> bool:
    fits = rows.dtype == torch.bfloat16 and len(rows) > 0 and not any(width % ALIGNMENT for width in widths)
    return fits and rows.is_cuda and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
