"""Fused RMSNorm, SwiGLU and cross-entropy, without temporaries. Backward keeps only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, backward_by_autograd, has_kernel, launch
from phalanx.runtime.torch_private import assert_async

_MAX_CUDA_WIDTH = 1 << 14  # a Triton program keeps a row in registers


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


@wrap_torch_function(lambda residual, addend, weight, eps: (residual, addend, weight))
def residual_rms_norm(residual: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm of `residual + addend`, and that sum. Backward adds the gradients of both in the same kernel."""
    view = weight.view_as(weight)  # ZeRO-3 all-gathers it here
    fits = addend is None or (addend.shape == residual.shape and are_plain(residual, addend))
    fits = fits and view.shape == residual.shape[-1:] and (len(view) <= _MAX_CUDA_WIDTH or not residual.is_cuda)
    if fits and are_plain(residual, view) and has_kernel(residual):
        addend = None if addend is None else addend.contiguous()
        return _ResidualNorm.apply(residual.contiguous(), addend, view.contiguous(), eps)
    total = residual if addend is None else residual + addend
    return rms_norm(total, weight, eps), total


@wrap_torch_function(lambda gate, up: (gate, up))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if are_plain(gate, up) and gate.shape == up.shape and has_kernel(gate):
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return plain_swiglu(gate, up)


@wrap_torch_function(lambda both: (both,))
def packed_swiglu(both: Tensor) -> Tensor:
    """The same, where the gate is the first half of the last dimension. Its gradient is one tensor too."""
    if are_plain(both) and has_kernel(both):
        return _PackedSwiGLU.apply(both.contiguous())
    return _plain_packed_swiglu(both)


def _plain_packed_swiglu(both: Tensor) -> Tensor:
    return plain_swiglu(*both.chunk(2, -1))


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
        ctx.sizes = hidden.numel() // len(weight), len(weight), eps
        out = torch.empty_like(hidden)
        launch("rms_norm", hidden, hidden, None, weight, out, None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_backward(ctx, grads[0], None, needs_weight_grad=ctx.needs_input_grad[1]), None


class _ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.sizes = residual.numel() // len(weight), len(weight), eps
        out, written = torch.empty_like(residual), None if addend is None else torch.empty_like(residual)
        launch("rms_norm", residual, residual, addend, weight, out, written, *ctx.sizes)
        total = residual if written is None else written
        ctx.save_for_backward(total, weight)
        return out, total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, weight_grad = _norm_backward(ctx, *grads, needs_weight_grad=ctx.needs_input_grad[2])
        return grad, grad if ctx.needs_input_grad[1] else None, weight_grad, None


def _norm_backward(
    ctx: Any, grad: Tensor, addend: Tensor | None, *, needs_weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    hidden, weight = ctx.saved_tensors
    if not _kernel_takes(hidden, grad, grad if addend is None else addend):
        out, plain_grad = backward_by_autograd(partial(plain_rms_norm, eps=ctx.sizes[2]), grad, hidden, weight)
        return out if addend is None else out + addend, plain_grad
    hidden, weight, addend = hidden.contiguous(), weight.contiguous(), None if addend is None else addend.contiguous()
    out, weight_grad = torch.empty_like(hidden), torch.empty_like(weight) if needs_weight_grad else None
    launch("rms_norm_backward", hidden, hidden, addend, weight, grad.contiguous(), out, weight_grad, *ctx.sizes)
    return out, weight_grad


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.sizes, out = (1, gate.numel(), gate.numel()), torch.empty_like(gate)
        launch("swiglu", gate, gate, up, out, None, None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if not _kernel_takes(gate, grads[0]):
            return backward_by_autograd(plain_swiglu, grads[0], gate, up)
        gate, up = gate.contiguous(), up.contiguous()
        outs = torch.empty_like(gate), torch.empty_like(up)
        launch("swiglu", gate, gate, up, grads[0].contiguous(), *outs, *ctx.sizes)
        return outs


class _PackedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        *leading, stride = both.shape
        ctx.sizes, out = (both.numel() // stride, stride // 2, stride), both.new_empty(*leading, stride // 2)
        launch("swiglu", both, *both.chunk(2, -1), out, None, None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (both,) = ctx.saved_tensors
        if not _kernel_takes(both, grads[0]):
            return backward_by_autograd(_plain_packed_swiglu, grads[0], both)
        both = both.contiguous()
        out = torch.empty_like(both)
        launch("swiglu", both, *both.chunk(2, -1), grads[0].contiguous(), *out.chunk(2, -1), *ctx.sizes)
        return (out,)


def _kernel_takes(*tensors: Tensor) -> bool:
    """Whether the kernel can run this backward: not if it is itself differentiated, as for a gradient penalty."""
    return not torch.is_grad_enabled() and are_plain(*tensors)
