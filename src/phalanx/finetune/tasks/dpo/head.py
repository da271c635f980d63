"""Computes a linear head and the DPO loss, a chunk of positions at a time.

A position's gradient is that of its cross-entropy times a slope, which is known only when its whole pair has been seen.
The hidden states' gradient can be scaled afterwards, but the weight's is a sum over positions. So chunks end where
pairs do, and only a pair that is longer than a chunk has some of its logits computed twice, if the head is trained.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from phalanx.parallel.context import OwnRows
from phalanx.parallel.head import Chunking, HeadInputs, add_matmul


@dataclass(frozen=True)
class AnswerPairs:
    """A micro-batch's answers, in the order of their positions: chosen, rejected, chosen and so on."""

    lengths: Sequence[int]  # each answer's labelled positions
    answer_of: Tensor  # [positions]
    reference: Tensor  # [answers], fp64: a sum over thousands of tokens would lose a margin's digits in fp32
    beta: float

    def log_probs(self, losses: Tensor, span: slice = slice(None)) -> Tensor:
        """Sums the cross-entropies of the positions in `span` into each answer's log-probability."""
        return torch.zeros_like(self.reference).index_add(0, self.answer_of[span], -losses.double())

    def rewards(self, log_probs: Tensor) -> Tensor:
        """Returns [pairs, 2]."""
        return (self.beta * (log_probs - self.reference)).view(-1, 2)

    def loss(self, log_probs: Tensor) -> Tensor:
        chosen, rejected = self.rewards(log_probs).unbind(1)
        return -logsigmoid(chosen - rejected).sum().float()

    def slopes(self, log_probs: Tensor) -> Tensor:
        """Returns the derivative of `loss` by each position's cross-entropy."""
        chosen, rejected = self.rewards(log_probs).unbind(1)
        slope = self.beta * torch.sigmoid(rejected - chosen).float()
        return torch.stack([slope, -slope], 1).flatten()[self.answer_of]


def pair_head_loss(
    head: HeadInputs, labels: Tensor, pairs: AnswerPairs, rows: OwnRows | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the loss, summed over the pairs, and each answer's log-probability, which has no gradient.

    Under context parallelism, the head has only the positions of `rows`, and may have a part of any pair.
    """
    size, trains = head.chunking.size, torch.is_grad_enabled()
    if rows is None or rows.group is None:
        return _PairHeadLoss.apply(*head, labels, pairs, list(chunks_of(pairs.lengths, size)), Tensor.detach, trains)
    own = replace(pairs, answer_of=rows.own(pairs.answer_of))
    runs = [*chunks_of([len(rows.values), 0], size)] or [[slice(0, 0)]]  # all ranks must get the head's gradient
    loss, log_probs = _PairHeadLoss.apply(*head, rows.own(labels), own, runs, rows.sum, trains)
    # Each rank has the whole loss, but the gradient through its own positions, which needs all ranks' shares.
    return loss.detach() + rows.sum(loss - loss.detach()), log_probs


def chunks_of(lengths: Sequence[int], size: int) -> Iterator[list[slice]]:
    """Yields the chunks of each run of whole pairs. A run has one, unless it is a single pair that is longer."""

    def split(start: int, stop: int) -> list[slice]:  # the last is full, since it alone is never computed twice
        return [slice(max(end - size, start), end) for end in reversed(range(stop, start, -size))]

    start = stop = 0
    for end in list(accumulate(lengths))[1::2]:
        if end - start > size and stop > start:
            yield split(start, stop)
            start = stop
        stop = end
    if stop > start:
        yield split(start, stop)


class _PairHeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunking: Chunking,
        labels: Tensor,
        pairs: AnswerPairs,
        runs: Sequence[list[slice]],
        sum_over_ranks: Callable[[Tensor], Tensor],
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        needs_hidden_grad, needs_weight_grad, needs_bias_grad = (training and n for n in ctx.needs_input_grad[:3])
        buffer, matmul = chunking.new_buffer(hidden, weight), chunking.matmul

        def cross_entropy(chunk: slice) -> tuple[Tensor, Tensor]:
            logits = matmul(hidden[chunk], weight.T, bias, buffer[: chunk.stop - chunk.start])
            losses, grad = chunking.chunk_loss(logits, labels[chunk], training)
            return losses, logits.copy_(grad) if training and grad is not logits else logits

        log_probs = torch.zeros_like(pairs.reference)
        hidden_grad = hidden.new_empty(hidden.shape) if needs_hidden_grad else None
        weight_grad, bias_grad = None, None
        for chunks in runs:
            for chunk in chunks:
                losses, grad = cross_entropy(chunk)
                log_probs += pairs.log_probs(losses, chunk)
                if hidden_grad is not None:
                    matmul(grad, weight, None, hidden_grad[chunk])
            log_probs = sum_over_ranks(log_probs)
            if not (needs_weight_grad or needs_bias_grad):
                continue
            slopes = pairs.slopes(log_probs)[:, None]
            for chunk in reversed(chunks):
                if chunk is not chunks[-1]:
                    _, grad = cross_entropy(chunk)
                if needs_weight_grad:
                    scaled = (hidden[chunk] * slopes[chunk]).to(hidden.dtype)
                    weight_grad = add_matmul(weight_grad, matmul, grad.T, scaled)
                if needs_bias_grad:
                    summed = grad.mul_(slopes[chunk]).sum(0, dtype=torch.float32)
                    bias_grad = summed if bias_grad is None else bias_grad + summed
        ctx.grads, ctx.slopes = (hidden_grad, weight_grad, bias_grad), pairs.slopes(log_probs) if training else None
        ctx.mark_non_differentiable(log_probs)
        return pairs.loss(log_probs), log_probs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, factors = ctx.grads, ((ctx.slopes * grads[0])[:, None], grads[0], grads[0])
        del ctx.grads  # they are scaled in place, so a second backward must fail
        scaled = (None if grad is None else grad.mul_(factor) for grad, factor in zip(saved, factors, strict=True))
        return *scaled, *(None,) * 6
