"""A linear head and its cross-entropy, a chunk of positions at a time.

The loss is a sum, so a chunk's gradient is known as soon as its logits are. It is computed then and the logits are
dropped: nothing is recomputed, and backward only multiplies by the incoming scalar.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from phalanx.model.fusion import cross_entropy_, has_kernel, matmul_bf16
from phalanx.parallel.tensor import VocabShard
from phalanx.runtime.device import has_fast_bf16

CHUNK_LOGITS = 2**23
_ON_A_CARD = 8  # chunks as one, since its products need thousands of positions to reach their speed
_ROUNDING = 64  # positions


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output x: `scale * x`, then `cap * tanh(x / cap)` if it has a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else (squashed / self.cap).square_().neg_().add_(1).mul_(self.scale)


Score = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]  # a chunk's summed loss, and in training its gradient
Product = Callable[..., Tensor]  # `matmul_bf16`


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    part: VocabShard | None = None,
    *,
    compiles: bool = False,
    fuses: bool = False,
    on_gpu: bool = False,
) -> Tensor:
    """The summed cross-entropy of `hidden` [positions, width] against `labels` [positions], in fp32.

    With a `part`, the weight holds only this rank's run of the vocabulary. `fuses` allows our kernels.
    """
    # Under ZeRO-3 a parameter is a stand-in that only torch's own operations resolve; a view of it is a plain tensor.
    weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
    hidden = hidden.to(weight.dtype) if part is None else part.fan_out(hidden.to(weight.dtype))
    score: Score = partial(_widened, transform, part, _compiled() if compiles else _score)
    logits, product = CHUNK_LOGITS * (_ON_A_CARD if on_gpu else 1), partial(matmul_bf16, fuses=fuses)
    if fuses and has_kernel(weight) and part is None and transform == LogitTransform():
        score, logits = _in_place, 8 // weight.itemsize * logits  # in the bytes that widening would take
    # Each chunk passes over the whole weight gradient, which would dominate if chunks were thin beside the width.
    size = max(logits // (part.size // part.group.size if part else len(weight)), weight.shape[1] // 4, 1)
    total = _HeadLoss.apply(hidden, weight, bias, labels, score, product, size, torch.is_grad_enabled())
    return total if part is None else part.sum_up(total)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        score: Score,
        product: Product,
        size: int,
        training: bool,
    ) -> Tensor:
        for_hidden, for_weight, for_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads, weight_grad, bias_grad = [], None, None
        # One buffer serves all chunks. Few sizes of it exist, so the next step's finds the same place in the heap.
        buffer = hidden.new_empty(min(size, -(-len(hidden) // _ROUNDING) * _ROUNDING), len(weight))
        for states, targets in zip(hidden.split(size), labels.split(size), strict=True):
            logits = product(states, weight.T, bias, buffer[: len(states)])
            loss, grad = score(logits, targets, training)
            total += loss
            if for_bias:
                bias_grad = grad.sum(0, dtype=torch.float32) + (0 if bias_grad is None else bias_grad)
            grad = logits.copy_(grad) if training and grad is not logits else logits
            if for_hidden:
                hidden_grads.append(product(grad, weight))
            if for_weight:
                weight_grad = _add_product(weight_grad, product, grad.T, states)
        ctx.grads = (torch.cat(hidden_grads) if for_hidden else None, weight_grad, bias_grad)
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # they are scaled in place, so a second backward must fail
        return *(None if grad is None else grad.mul_(outer) for grad in grads), None, None, None, None, None


def _in_place(logits: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    return cross_entropy_(logits, labels, trains=training), logits


def _widened(
    transform: LogitTransform,
    part: VocabShard | None,
    score: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    training: bool,
) -> tuple[Tensor, Tensor]:
    logits, targets = transform.apply_(logits.float()), labels[:, None]
    slope = transform.slope(logits) if training else 1.0
    normalizer = part and part.side_by_side(logits.logsumexp(1, keepdim=True)).logsumexp(0)
    places, ours = part.locate(targets) if part else (targets, torch.ones_like(targets, dtype=torch.bool))
    loss = score(logits, normalizer, places, ours, training)
    return loss, logits.mul_(slope) if training and transform != LogitTransform() else logits


def _score(logits: Tensor, normalizer: Tensor | None, places: Tensor, ours: Tensor, training: bool) -> Tensor:
    """The summed loss of the targets that are `ours`. In training, the logits become its gradient."""
    if normalizer is None:
        torch.log_softmax(logits, dim=1, out=logits)
    else:
        logits -= normalizer
    loss = -torch.where(ours, logits.gather(1, places), 0).sum()
    if training:
        logits.exp_().scatter_add_(1, places, -ours.float())
    return loss


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_score, dynamic=True)  # the number of labelled positions changes with every batch


def _add_product(total: Tensor | None, product: Product, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right. Sums over chunks are kept in fp32, so the chunk size costs no precision.

    The loss scale applies only later, so in fp16 even one chunk's sum could overflow.
    """
    is_fp16 = left.dtype == torch.float16
    if is_fp16 and left.is_cpu:
        left, right = left.float(), right.float()
    if total is None:
        return torch.mm(left, right, torch.float32) if is_fp16 and left.is_cuda else product(left, right)
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    total = total.float()
    if total.is_cuda and (is_fp16 or has_fast_bf16(total.device)):
        return torch.addmm(total, left, right, torch.float32, out=total)
    return total.add_(product(left, right))
