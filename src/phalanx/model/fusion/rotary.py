"""Applies rotary position embeddings in one kernel, which rotates each head's two halves into each other."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, has_kernel, launch

Heads = TypeVar("Heads", Tensor, tuple[Tensor, ...])


def plain_rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


@wrap_torch_function(lambda heads, cos, sin: (*heads, cos, sin) if isinstance(heads, tuple) else (heads, cos, sin))
def rotate(heads: Heads, cos: Tensor, sin: Tensor) -> Heads:
    """Rotates `heads` [batch, heads, length, an even width] by `cos` and `sin` [batch or 1, length, width].

    A tuple, such as the queries and the keys, takes one autograd node.
    """
    if isinstance(heads, tuple):
        return _rotate_all(heads, cos, sin)
    return _rotate_all((heads,), cos, sin)[0]


def _rotate_all(group: tuple[Tensor, ...], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    if are_plain(*group, cos, sin) and has_kernel(cos) and not (cos.requires_grad or sin.requires_grad):
        return _Rotation.apply(cos, sin, False, *group)
    return tuple(plain_rotate(heads, cos, sin) for heads in group)


def _launch(heads: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    batch, count, length, width = shape = heads.shape
    strides = length * count * width, width, count * width, 1  # positions before heads, as the projections have it
    source = heads if heads.stride() == strides else heads.transpose(1, 2).contiguous()
    out = heads.new_empty_strided(shape, strides)
    launch("rotate", heads, source, cos, sin, out, batch * length, cos.shape[0] * length, count, width, transposed)
    return out


class _Rotation(torch.autograd.Function):
    """The rotation is linear, so its backward is its transpose, and the transpose's backward is the rotation."""

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, transposed: bool, *group: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.transposed, cos, sin = transposed, cos.contiguous(), sin.contiguous()
        outs = [_launch(heads, cos, sin, transposed) for heads in group]
        ctx.set_materialize_grads(False)
        if not all(ctx.needs_input_grad[3:]):  # as for frozen keys
            ctx.mark_non_differentiable(
                *(out for out, needs in zip(outs, ctx.needs_input_grad[3:], strict=True) if not needs)
            )
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        given = [grad for grad in grads if grad is not None]
        if not are_plain(*given, cos, sin):
            sin = sin if ctx.transposed else -sin.roll(sin.shape[-1] // 2, -1)
            found = [plain_rotate(grad, cos, sin) for grad in given]
        elif torch.is_grad_enabled():
            found = list(_Rotation.apply(cos, sin, not ctx.transposed, *given))
        else:
            found = [_launch(grad, cos.contiguous(), sin.contiguous(), not ctx.transposed) for grad in given]
        return None, None, None, *[None if grad is None else found.pop(0) for grad in grads]
