"""Turns a micro-batch's addends into its share of the step's loss.

A mean's share is its count over the total count, which is known only when all micro-batches have run. One total is
corrected in the update. So a step first assumes that all counts are in proportion to one weight, and records them. If
they were not, it runs again with their totals.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from phalanx.model.losses.addends import Addends, Kind, total

Form = Literal["pair", "sum", "mean", "means", "mixed", "fixed"]


@dataclass(frozen=True)
class Term:
    """One micro-batch's loss. Everything is a scalar on the device, so that nothing waits for it."""

    sum: Tensor
    count: Tensor
    metrics: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    form: Form = "pair"  # the step's loss is the total itself for a "sum", and else the total over the count
    counts: Mapping[str, Tensor] = field(default_factory=dict)  # of each mean; assumed to be in proportion to `count`
    refusal: str | None = None


@dataclass(frozen=True)
class GlobalBatch:
    """What is known of a step's samples on all data ranks."""

    samples: int = 1
    is_split: bool = False
    step: int = 0
    counts: Mapping[str, float] | None = None  # in a second run, the total count of each mean
    weight: float = 0.0  # and the total of the terms' own counts


def scalar(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        if not value.is_cpu or device.type == "cpu":
            return value.detach().reshape(()).to(device, torch.float64)
        value = value.item()  # a copy to the GPU would wait for it
    return torch.full((), float(value), dtype=torch.float64, device=device)


def share_of(addends: Addends, fraction: float, totals: Mapping[str, float], device: torch.device) -> Tensor:
    """Returns a part's share of the batch's loss, given its `fraction` of the samples and each mean's total count."""
    share = torch.zeros((), device=device)
    for addend in addends:
        if addend.kind is Kind.MEAN:  # the mean of nothing may be NaN, but its zero must keep a gradient
            weight = (scalar(addend.count, device) / (totals.get(addend.key) or 1)).float()
            share = share + torch.where(weight != 0, addend.value, 0) * weight
        else:
            share = share + addend.value * (1 if addend.kind is Kind.SUM else fraction)
    return share


def weigh(loss: Tensor, addends: Addends, samples: int, global_batch: GlobalBatch, device: torch.device) -> Term:
    sums, means, fixed = ([each for each in addends if each.kind is kind] for kind in (Kind.SUM, Kind.MEAN, Kind.FIXED))
    masked = [each.count for each in means if each.follows_data and not sums]
    weight = scalar(masked[0] if masked else samples, device)
    if global_batch.counts is not None:
        share = share_of(addends, samples / global_batch.samples, global_batch.counts, device)
        if global_batch.weight:
            return Term(share * global_batch.weight, weight)
        return Term(share * global_batch.samples, scalar(samples, device))
    counts = {mean.key: scalar(mean.count, device) for mean in means}
    if sums and not means and not fixed:
        return Term(loss, weight, form="sum")
    if sums:
        mixed = loss.new_zeros(()) + total(sums) * global_batch.samples + total([*means, *fixed]) * samples
        return Term(mixed, weight, form="mixed", counts=counts)
    form: Form = "mean" if means else "fixed"
    if len(means) > 1:
        form = "means"
    # The mean of nothing is NaN, and so is any multiple of it: only selecting gives zero.
    return Term(torch.where(weight != 0, loss * weight.float(), 0), weight, form=form, counts=counts)
