"""Computes the per-token statistics of TRL's fused head on the CPU, with our matmul and for labelled positions only.

TRL's own version has Triton kernels for GPUs. It stays in use there, and for whatever this one does not know.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from phalanx.model.fusion import matmul_bf16
from phalanx.parallel.context import own_rows
from phalanx.parallel.head import LogitTransform, add_matmul
from phalanx.runtime.torch_private import DisableTorchFunction

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = """ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs
support_ids score_ids vocab_size"""
_STATISTICS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in the order of TRL's results
_CHUNK_LOGITS = 2**24


@contextmanager
def faster_fused_head(inputs: Mapping[str, Any], *, fuses: bool = True) -> Iterator[None]:
    """Surrounds a model's call with these keyword arguments. `fuses` allows our version."""
    module, labels = sys.modules.get(_MODULE), inputs.get("shift_labels")
    if labels is None and inputs.get("labels") is not None and inputs.get("fused_lm_head"):
        labels = inputs["labels"][:, 1:]
    theirs: Any = getattr(module, _FUNCTION, None)
    if not (inputs.get("fused_lm_head") and labels is not None and _is_known(theirs)):
        yield
        return
    setattr(module, _FUNCTION, SimpleNamespace(apply=partial(_on_own_rows, theirs, labels, fuses and labels.is_cpu)))
    try:
        yield
    finally:
        setattr(module, _FUNCTION, theirs)


def _is_known(function: Any) -> bool:
    forward = getattr(function, "forward", None)
    return forward is not None and list(inspect.signature(forward).parameters) == _PARAMETERS.split()


def _on_own_rows(theirs: Any, labels: Tensor, is_ours: bool, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Shares the positions among the ranks of a context group."""
    hidden, weight, bias, targets, *options, support_ids, score_ids, vocab_size = arguments
    rows = own_rows(hidden).balanced()
    own_targets, *own_ids = (None if each is None else rows.own(each) for each in (targets, support_ids, score_ids))
    own = rows.values, weight, bias, own_targets, *options, *own_ids, vocab_size
    is_ours &= labels.numel() == len(targets)
    found = _apply(theirs, rows.own(labels.flatten()), *own) if is_ours else theirs.apply(*own)
    return tuple(None if each is None else rows.gather(each) for each in found)


def _apply(theirs: Any, labels: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, targets, temperature, _, cap, scale, outputs, *unusual = arguments
    is_usual = all(each is None for each in unusual) and set(outputs) <= set(_STATISTICS)
    if not is_usual or hidden.dtype != weight.dtype:
        return theirs.apply(*arguments)
    weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)  # ZeRO-3 all-gathers them here
    with DisableTorchFunction():
        kept = (labels.flatten() != -100).nonzero().squeeze(1)
        transform = LogitTransform(scale / temperature, cap / temperature if cap else None)
        found = _TokenStatistics.apply(hidden[kept], weight, bias, targets[kept], transform, {"log_probs", *outputs})
        return *(
            None if each is None else each.new_zeros(len(targets)).index_copy(0, kept, each) for each in found
        ), None


def _chunks(positions: int, weight: Tensor) -> Iterator[slice]:
    size = max(_CHUNK_LOGITS // len(weight), 1)
    return (slice(start, start + size) for start in range(0, positions, size))


class _TokenStatistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        wanted: set[str],
    ) -> tuple[Tensor | None, ...]:
        found = {name: torch.zeros(len(hidden), dtype=torch.bool if name == "is_top1" else None) for name in wanted}
        for chunk in _chunks(len(hidden), weight):
            logits = transform.apply_(matmul_bf16(hidden[chunk], weight.T, bias).float())
            if "mean_logits" in wanted:
                found["mean_logits"][chunk] = logits.mean(1)
            if "is_top1" in wanted:
                found["is_top1"][chunk] = logits.argmax(1) == targets[chunk]
            log_probs = torch.log_softmax(logits, 1, out=logits)
            found["log_probs"][chunk] = log_probs.gather(1, targets[chunk, None]).squeeze(1)
            probs = log_probs.exp() if wanted & {"entropy", "log_sum_sq_probs"} else log_probs
            if "log_sum_sq_probs" in wanted:
                found["log_sum_sq_probs"][chunk] = probs.square().sum(1).log()
            if "entropy" in wanted:
                found["entropy"][chunk] = -probs.mul_(log_probs).sum(1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, targets, found.get("entropy"))
        ctx.transform = transform
        ctx.mark_non_differentiable(*(found[name] for name in _STATISTICS[2:] if name in wanted))
        return tuple(map(found.get, _STATISTICS))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        of_log_probs, of_entropy = torch.zeros(len(hidden)) if grads[0] is None else grads[0], grads[1]
        hidden_grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        weight_grad = None if len(hidden) or not ctx.needs_input_grad[1] else torch.zeros_like(weight)
        bias_grad = torch.zeros(len(weight)) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(len(hidden), weight):
            rounded = matmul_bf16(hidden[chunk], weight.T, bias)
            logits = ctx.transform.apply_(rounded.float())
            slope, factor = ctx.transform.slope(logits), of_log_probs[chunk, None]
            if of_entropy is not None:  # its derivative by a logit is -p * (log p + entropy)
                factor = factor + of_entropy[chunk, None] * (logits.log_softmax(1) + entropy[chunk, None])
            grad = torch.softmax(logits, 1, out=logits).mul_(-factor)
            grad.scatter_add_(1, targets[chunk, None], of_log_probs[chunk, None])
            if ctx.transform != LogitTransform():
                grad.mul_(slope)
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad if grad is rounded else rounded.copy_(grad)
            if hidden_grad is not None:
                matmul_bf16(grad, weight, None, hidden_grad[chunk])
            if ctx.needs_input_grad[1]:
                weight_grad = add_matmul(weight_grad, matmul_bf16, grad.T, hidden[chunk])
        return hidden_grad, weight_grad, bias_grad, None, None, None
