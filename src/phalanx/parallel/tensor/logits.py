"""Logits that stay sharded by vocabulary until an operation needs all of them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from phalanx.distributed.layout import even_run
from phalanx.parallel.deferred_logits import DeferredLogits
from phalanx.parallel.tensor.collectives import gather_from_tp
from phalanx.parallel.tensor.vocabulary import VocabParallelCrossEntropy, VocabShard
from phalanx.runtime.torch_private import assert_async


class VocabParallelLogits(DeferredLogits):
    """What a loss usually does to logits stays on this rank's shard; the rest all-gathers them."""

    vocabulary: VocabShard

    @classmethod
    def of(cls, local: Tensor, vocabulary: VocabShard) -> Self:
        shard = even_run(vocabulary.size, vocabulary.group.size, vocabulary.group.rank)
        logits = cls._wrap(vocabulary.size, local.dtype, lambda grad, _: [grad.narrow(-1, *shard)], local)
        logits.vocabulary = vocabulary
        return logits

    def _holding(self, local: Tensor) -> Self:
        return self.of(local, self.vocabulary)

    def _elementwise(self, name: str, call: Callable[[Tensor], Tensor], operands: Sequence[Any]) -> Self:
        return self._holding(call(self.local))

    def _compute_whole(self) -> Tensor:
        return gather_from_tp(self.local, self.vocabulary.group, -1, self.vocabulary.size)

    def _cross_entropy(self, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        vocabulary, ignored = self.vocabulary, target == ignore_index
        valid = ignored | ((target >= 0) & (target < vocabulary.size))
        assert_async(valid.all(), "a target of the cross-entropy is outside the vocabulary")
        losses = _CrossEntropy.apply(self.local.float(), target, vocabulary)
        # `nll_loss` on one class applies the reduction, and leaves out the ignored positions.
        return functional.nll_loss(-losses, -ignored.long(), ignore_index=-1, reduction=reduction).to(self.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Returns the losses as [positions, 1]. Forward and backward each allocate one buffer of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, vocabulary: VocabShard) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.cross_entropy = VocabParallelCrossEntropy(logits, labels, vocabulary)
        return ctx.cross_entropy.losses.clone()  # an output that `ctx` holds would be a reference cycle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.cross_entropy.gradient_(ctx.saved_tensors[0].softmax(1), grads[0]), None, None
