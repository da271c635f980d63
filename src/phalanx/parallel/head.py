"""Computes a linear head and its cross-entropy, a chunk of positions at a time.

The loss is a sum, so a chunk's gradient is known as soon as its logits are. It is computed then and the logits are
dropped: nothing is recomputed, and backward only multiplies by the incoming scalar.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.model.fusion import cross_entropy_, has_kernel, matmul_bf16
from phalanx.parallel.tensor import VocabParallelCrossEntropy, VocabShard, copy_to_tp
from phalanx.runtime.device import has_fast_bf16

CHUNK_LOGITS = 2**23
_GPU_CHUNK_FACTOR = 8  # a GPU's matmuls need thousands of positions to reach their speed
_ROUNDING = 64  # the logits' buffer holds a multiple of this many positions


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output x: `scale * x`, then `cap * tanh(x / cap)` if it has a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else (transformed / self.cap).square_().neg_().add_(1).mul_(self.scale)


ChunkLoss = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]  # the losses, and in training their gradient
Matmul = Callable[..., Tensor]  # `matmul_bf16`


@dataclass(frozen=True)
class Chunking:
    """How a head is computed: with which kernels, and for how many positions at a time."""

    chunk_loss: ChunkLoss
    matmul: Matmul
    size: int

    def new_buffer(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Returns room for a chunk's logits. Few sizes of it exist, so the next step's finds the same place."""
        return hidden.new_empty(min(self.size, -(-len(hidden) // _ROUNDING) * _ROUNDING), len(weight))


class HeadInputs(NamedTuple):
    hidden: Tensor  # [positions, width]
    weight: Tensor
    bias: Tensor | None
    chunking: Chunking


def head_inputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    shard: VocabShard | None = None,
    *,
    compiles: bool = False,
    fuses: bool = False,
    on_gpu: bool = False,
) -> HeadInputs:
    """Prepares a head's tensors for a loss that takes them in chunks, and chooses the kernels.

    With a `shard`, the weight holds only this rank's range of the vocabulary. `fuses` allows our kernels.
    """
    # Under ZeRO-3 only torch's own operations all-gather a parameter. A view of it is a plain tensor.
    weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
    hidden, classes = hidden.to(weight.dtype), len(weight)
    chunk_logits = CHUNK_LOGITS * (_GPU_CHUNK_FACTOR if on_gpu else 1)
    chunk_loss: ChunkLoss
    if shard is not None:
        hidden, classes = copy_to_tp(hidden, shard.group), shard.size // shard.group.size  # equal on all ranks
        chunk_loss = partial(_fp32_cross_entropy, transform, partial(_sharded_loss, shard))
    elif fuses and has_kernel(weight) and transform == LogitTransform():
        chunk_loss = _fused_cross_entropy
        chunk_logits *= 8 // weight.itemsize  # in the memory that an fp32 copy and its temporaries would take
    else:
        chunk_loss = partial(_fp32_cross_entropy, transform, _compiled_loss() if compiles else _plain_loss)
    # Each chunk passes over the whole weight gradient, which would dominate if chunks were thin beside the width.
    size = max(chunk_logits // classes, weight.shape[1] // 4, 1)
    return HeadInputs(hidden, weight, bias, Chunking(chunk_loss, partial(matmul_bf16, fuses=fuses), size))


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    shard: VocabShard | None = None,
    **options: bool,
) -> Tensor:
    """Returns the summed cross-entropy against `labels` [positions], in fp32. See `head_inputs`."""
    return HeadLoss.apply(
        *head_inputs(hidden, weight, bias, transform, shard, **options), labels, torch.is_grad_enabled()
    )


class HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunking: Chunking,
        labels: Tensor,
        training: bool,
    ) -> Tensor:
        needs_hidden_grad, needs_weight_grad, needs_bias_grad = (training and n for n in ctx.needs_input_grad[:3])
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads, weight_grad, bias_grad = [], None, None
        buffer, matmul = chunking.new_buffer(hidden, weight), chunking.matmul
        for states, targets in zip(hidden.split(chunking.size), labels.split(chunking.size), strict=True):
            logits = matmul(states, weight.T, bias, buffer[: len(states)])
            losses, grad = chunking.chunk_loss(logits, targets, training)
            total += losses.sum()
            if needs_bias_grad:
                bias_grad = grad.sum(0, dtype=torch.float32) + (0 if bias_grad is None else bias_grad)
            if training and grad is not logits:
                grad = logits.copy_(grad)  # back in the compute dtype
            if needs_hidden_grad:
                hidden_grads.append(matmul(grad, weight))
            if needs_weight_grad:
                weight_grad = add_matmul(weight_grad, matmul, grad.T, states)
        ctx.grads = (torch.cat(hidden_grads) if needs_hidden_grad else None, weight_grad, bias_grad)
        return total

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # they are scaled in place, so a second backward must fail
        return *(None if grad is None else grad.mul_(loss_grad) for grad in grads), None, None, None


def _fused_cross_entropy(logits: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    return cross_entropy_(logits, labels, trains=training), logits


def _fp32_cross_entropy(
    transform: LogitTransform, loss_fn: Callable[..., Tensor], logits: Tensor, labels: Tensor, training: bool
) -> tuple[Tensor, Tensor]:
    """Widens and transforms the logits for `loss_fn`, which overwrites them with their gradient in training."""
    logits = transform.apply_(logits.float())
    slope = transform.slope(logits) if training else 1.0
    losses = loss_fn(logits, labels, training)
    if training and transform != LogitTransform():
        logits.mul_(slope)
    return losses, logits


def _sharded_loss(shard: VocabShard, logits: Tensor, labels: Tensor, training: bool) -> Tensor:
    cross_entropy = VocabParallelCrossEntropy(logits, labels, shard, in_place=True)
    if training:
        cross_entropy.gradient_(logits)
    return cross_entropy.losses[:, 0]


def _plain_loss(logits: Tensor, labels: Tensor, training: bool) -> Tensor:
    indices = labels[:, None]
    log_probs = torch.log_softmax(logits, dim=1, out=logits).gather(1, indices)
    if training:
        logits.exp_().scatter_add_(1, indices, torch.full_like(log_probs, -1))
    return -log_probs[:, 0]


@cache
def _compiled_loss() -> Callable[..., Tensor]:
    return torch.compile(_plain_loss, dynamic=True)  # the number of labelled positions changes with every batch


def add_matmul(total: Tensor | None, matmul: Matmul, left: Tensor, right: Tensor) -> Tensor:
    """Returns total + left @ right. Sums over chunks are kept in fp32, so the chunk size costs no precision.

    The loss scale applies only later, so in fp16 even one chunk's sum could overflow.
    """
    is_fp16 = left.dtype == torch.float16
    if is_fp16 and left.is_cpu:
        left, right = left.float(), right.float()
    if total is None:
        return torch.mm(left, right, torch.float32) if is_fp16 and left.is_cuda else matmul(left, right)
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    total = total.float()
    if total.is_cuda and (is_fp16 or has_fast_bf16(total.device)):
        return torch.addmm(total, left, right, torch.float32, out=total)
    return total.add_(matmul(left, right))
