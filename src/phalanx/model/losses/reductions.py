"""The torch calls that reduce a tensor to a sum or a mean, and the true denominator of each mean."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.model.losses.addends import Kind

CLASS_LOSSES = ("cross_entropy", "nll_loss")
_SUMS = frozenset("sum nansum count_nonzero trace dot vdot inner matmul __matmul__ einsum".split())  # noqa: SIM905
_ELEMENTWISE_LOSSES = frozenset(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
    poisson_nll_loss gaussian_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss""".split()  # noqa: SIM905
)
_VECTOR_LOSSES = frozenset(
    """cosine_embedding_loss triplet_margin_loss triplet_margin_with_distance_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss""".split()  # noqa: SIM905
)
LOSSES = frozenset((*CLASS_LOSSES, *_ELEMENTWISE_LOSSES, *_VECTOR_LOSSES, "ctc_loss", "linear_cross_entropy"))


def reduction_of(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Kind, Tensor | float] | None:
    """Returns the kind and the count of a call that gave a scalar, or None if it is neither a sum nor a mean."""
    source = next((value for value in (*args, *options.values()) if isinstance(value, Tensor)), None)
    size = 1 if source is None else source.numel()
    asks_for_sum = options.get("reduction") == "sum" or options.get("size_average") is False
    if name in _SUMS or (name in LOSSES and asks_for_sum):
        return Kind.SUM, size
    if source is None:
        return None
    if name == "mean":
        return Kind.MEAN, size
    if name == "nanmean":
        return Kind.MEAN, (~source.isnan()).sum()
    if name not in LOSSES or options.get("reduction") == "none":
        return None
    return Kind.MEAN, _denominator(name, args, options)


def _denominator(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Tensor | float:
    scores, weight = args[0], options.get("weight")
    if name in CLASS_LOSSES or name == "linear_cross_entropy":
        target, ignored = args[1 if name in CLASS_LOSSES else 2], options.get("ignore_index")
        if target.is_floating_point():  # class probabilities
            return target.numel() // target.shape[min(1, target.dim() - 1)]
        kept = target != (-100 if ignored is None else ignored)
        return (kept if weight is None else weight[(target * kept).long()] * kept).sum()
    if name == "ctc_loss":
        return scores.shape[1] if scores.dim() == 3 else 1
    if name in _VECTOR_LOSSES:
        return math.prod(scores.shape[:-1])
    if options.get("reduction") == "batchmean":
        return len(scores)
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.detach().sum()
    return scores.numel() if scores.shape == args[1].shape else torch.broadcast_tensors(*args[:2])[0].numel()
