"""Fused RMSNorm, SwiGLU and cross-entropy, without temporaries. Backward keeps only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, backward_by_autograd, has_kernel, launch
from phalanx.runtime.torch_private import assert_async

_ROWS_PER_SUM = 64  # rows that add into one partial sum of the weight's gradient


def plain_rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(hidden.dtype)


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@wrap_torch_function(lambda hidden, weight, eps: (hidden, weight))
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    view = weight.view_as(weight)  # ZeRO-3 all-gathers it here
    if are_plain(hidden, view) and weight.shape == hidden.shape[-1:]:
        if hidden.is_cuda:  # torch's own is fused there
            return functional.rms_norm(hidden, weight.shape, weight, eps)
        if has_kernel(hidden):
            return _RMSNorm.apply(hidden.contiguous(), view.contiguous(), eps)
    return plain_rms_norm(hidden, weight, eps)


@wrap_torch_function(lambda gate, up: (gate, up))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if are_plain(gate, up) and gate.shape == up.shape and has_kernel(gate):
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return plain_swiglu(gate, up)


def cross_entropy_(logits: Tensor, labels: Tensor, *, trains: bool) -> Tensor:
    """Returns each position's loss, for `logits` [positions, classes] in fp32, where `has_kernel(logits)`.

    If it `trains`, the logits are overwritten with their gradient.
    """
    are_valid = ((labels >= 0) & (labels < logits.shape[1])).all()
    message = f"a label is not among the head's {logits.shape[1]} classes"
    if not labels.is_cpu:
        assert_async(are_valid, message)  # as torch's own loss does on a GPU
    elif not are_valid:
        raise IndexError(message)
    assert logits.is_contiguous() and labels.shape == logits.shape[:1]
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    launch("cross_entropy", logits, logits, labels.long().contiguous(), losses, *logits.shape, trains)
    return losses


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.sizes = hidden.numel() // len(weight), len(weight), eps, _ROWS_PER_SUM
        out = torch.empty_like(hidden)
        launch("rms_norm", hidden, hidden, weight, None, out, None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = (saved.contiguous() for saved in ctx.saved_tensors)
        rows, width, eps, _ = ctx.sizes
        if not _kernel_takes(grads[0], hidden):
            return *backward_by_autograd(partial(plain_rms_norm, eps=eps), grads[0], hidden, weight), None
        out, sums = torch.empty_like(hidden), hidden.new_zeros(-(-rows // _ROWS_PER_SUM), width, dtype=torch.float32)
        launch("rms_norm", hidden, hidden, weight, grads[0].contiguous(), out, sums, *ctx.sizes)
        return out, sums.sum(0).to(weight.dtype), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        launch("swiglu", gate, gate, up, out, None, None, gate.numel())
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (saved.contiguous() for saved in ctx.saved_tensors)
        if not _kernel_takes(grads[0], gate):
            return backward_by_autograd(plain_swiglu, grads[0], gate, up)
        outs = torch.empty_like(gate), torch.empty_like(up)
        launch("swiglu", gate, gate, up, grads[0].contiguous(), *outs, gate.numel())
        return outs


def _kernel_takes(grad: Tensor, saved: Tensor) -> bool:
    """Whether the kernel can run this backward: not if it is itself differentiated, as for a gradient penalty."""
    return not torch.is_grad_enabled() and are_plain(grad, saved)
