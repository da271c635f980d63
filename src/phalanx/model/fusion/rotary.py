"""Applies rotary position embeddings in one kernel, which rotates each head's two halves into each other."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, empty_heads, has_kernel, launch


def plain_rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


@wrap_torch_function(lambda heads, cos, sin: (heads, cos, sin))
def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates `heads` [batch, heads, length, an even width] by `cos` and `sin` [batch or 1, length, width]."""
    if are_plain(heads, cos, sin) and has_kernel(heads) and not (cos.requires_grad or sin.requires_grad):
        return _Rotation.apply(heads, cos, sin, False)
    return plain_rotate(heads, cos, sin)


class _Rotation(torch.autograd.Function):
    """The rotation is linear, so its backward is its transpose, and the transpose's backward is the rotation."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.transposed = transposed
        source, out = heads.transpose(1, 2).contiguous(), empty_heads(heads)
        (batch, count, length, width), angles = heads.shape, (cos.contiguous(), sin.contiguous())
        launch("rotate", heads, source, *angles, out, batch * length, len(cos) * length, count, width, transposed)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        if are_plain(grads[0], cos, sin):
            return _Rotation.apply(grads[0], cos, sin, not ctx.transposed), None, None, None
        sin = sin if ctx.transposed else -sin.roll(sin.shape[-1] // 2, -1)
        return plain_rotate(grads[0], cos, sin), None, None, None
