"""A vocabulary that is sharded over a tensor group, and the cross-entropy of logits that are sharded with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run
from phalanx.parallel.tensor.collectives import gather_from_tp


@dataclass(frozen=True)
class VocabShard:
    """This rank's contiguous range of the token ids."""

    group: Group
    size: int  # of the full vocabulary

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's index in this shard (0 if it is in another), and whether it is in this shard."""
        start, length = even_run(self.size, self.group.size, self.group.rank)
        is_local = (tokens >= start) & (tokens < start + length)
        return (tokens - start) * is_local, is_local


class VocabParallelCrossEntropy:
    """The cross-entropy of sharded logits, outside autograd. It all-gathers two numbers for each position."""

    def __init__(self, logits: Tensor, labels: Tensor, shard: VocabShard, *, in_place: bool = False) -> None:
        """Takes fp32 `logits` [positions, this shard's classes]. `in_place` overwrites them with their softmax."""
        self._indices, self._is_local = shard.locate(labels[:, None])
        label_logits = torch.where(self._is_local, logits.gather(1, self._indices), 0)
        # The largest probability is exp(top - log-sum-exp), so the softmax gives the latter with no other buffer.
        top = logits.amax(1, keepdim=True)
        local_log_sum = top - torch.softmax(logits, 1, out=logits if in_place else None).amax(1, keepdim=True).log()
        self._is_masked = top.isneginf()  # a shard whose classes are all masked has no softmax
        local_log_sum.masked_fill_(self._is_masked, -torch.inf)
        local = torch.stack([local_log_sum, label_logits])
        log_sums, label_logits = gather_from_tp(local[None], shard.group, 0, shard.group.size).unbind(1)
        log_sum = log_sums.logsumexp(0)
        self._local_probability = (local_log_sum - log_sum).exp()  # of all this shard's classes together
        self.losses = log_sum - label_logits.sum(0)  # [positions, 1], equal on all ranks

    def gradient_(self, softmax: Tensor, loss_grads: Tensor | float = 1.0) -> Tensor:
        """Overwrites the softmax of this shard's logits with their gradient."""
        softmax.masked_fill_(self._is_masked, 0).mul_(self._local_probability * loss_grads)
        return softmax.scatter_add_(1, self._indices, self._is_local.float() * -loss_grads)
