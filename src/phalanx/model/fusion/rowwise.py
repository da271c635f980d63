"""RMS norm, the SwiGLU gate and cross-entropy, without temporaries. Backward keeps only their inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, by_autograd, has_kernel, launch

_ROWS_A_SUM = 64  # of the weight's gradient


def plain_rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = hidden.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(hidden.dtype)


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@wrap_torch_function(lambda hidden, weight, eps: (hidden, weight))
def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    whole = weight.view_as(weight)  # no parameter
    if are_plain(hidden, whole) and weight.shape == hidden.shape[-1:]:
        if hidden.is_cuda:  # where torch's is one pass already
            return functional.rms_norm(hidden, weight.shape, weight, eps)
        if has_kernel(hidden):
            return _Norm.apply(hidden.contiguous(), whole.contiguous(), eps)
    return plain_rms_norm(hidden, weight, eps)


@wrap_torch_function(lambda gate, up: (gate, up))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if are_plain(gate, up) and gate.shape == up.shape and has_kernel(gate):
        return _Gate.apply(gate.contiguous(), up.contiguous())
    return plain_swiglu(gate, up)


def cross_entropy_(logits: Tensor, labels: Tensor, *, trains: bool) -> Tensor:
    """The sum over [positions, classes], in fp32. If it `trains`, the logits become its gradient. Served types only."""
    are_known = ((labels >= 0) & (labels < logits.shape[1])).all()
    fault = f"a label is not among the head's {logits.shape[1]} classes"
    if not labels.is_cpu:
        torch._assert_async(are_known, fault)  # as torch's own loss does on a card
    elif not are_known:
        raise IndexError(fault)
    assert logits.is_contiguous() and labels.shape == logits.shape[:1]
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    launch("cross_entropy", logits, logits, labels.long().contiguous(), losses, *logits.shape, trains)
    return losses.sum()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.sizes = hidden.numel() // len(weight), len(weight), eps, _ROWS_A_SUM
        launch("rms_norm", hidden, hidden, weight, None, out := torch.empty_like(hidden), None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), (rows, width, eps, _) = (t.contiguous() for t in ctx.saved_tensors), ctx.sizes
        if not _takes(grads[0], hidden):
            return *by_autograd(partial(plain_rms_norm, eps=eps), grads[0], hidden, weight), None
        out, sums = torch.empty_like(hidden), hidden.new_zeros(-(-rows // _ROWS_A_SUM), width, dtype=torch.float32)
        launch("rms_norm", hidden, hidden, weight, grads[0].contiguous(), out, sums, *ctx.sizes)
        return out, sums.sum(0).to(weight.dtype), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        launch("swiglu", gate, gate, up, out := torch.empty_like(gate), None, None, gate.numel())
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (saved.contiguous() for saved in ctx.saved_tensors)
        if not _takes(grads[0], gate):
            return by_autograd(plain_swiglu, grads[0], gate, up)
        outs = torch.empty_like(gate), torch.empty_like(up)
        launch("swiglu", gate, gate, up, grads[0].contiguous(), *outs, gate.numel())
        return outs


def _takes(grad: Tensor, saved: Tensor) -> bool:
    """Not in a backward pass that is itself differentiated, as for a gradient penalty."""
    return not torch.is_grad_enabled() and are_plain(grad, saved)
