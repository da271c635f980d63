"""Puts a scalar of the global batch together from the ranks' parts, such as a loss or a logged value.

Each rank describes its part as addends: sums over its samples, means with their counts, and constants.
"""

from collections.abc import Sequence
from typing import Any

import torch

from phalanx.model.losses import Addend, Kind, scalar, total_counts

Part = list[list[Any]]  # as JSON: each addend's kind, key, value, count and place


def describe(scalars: Sequence[Sequence[Addend]], device: torch.device) -> list[Part]:
    """Returns each scalar's part. The host waits for the device once."""
    numbers = [
        scalar(each, device) for addends in scalars for addend in addends for each in (addend.value, addend.count)
    ]
    read = iter(torch.stack(numbers).tolist() if numbers else ())
    return [
        [[each.kind.name, each.key, next(read), next(read), each.place and each.place.describe()] for each in addends]
        for addends in scalars
    ]


def totals_of(parts: Sequence[Part]) -> list[dict[str, float]]:
    """Returns the total count of each mean, for each rank under its own keys."""
    means = [{key: (count, place) for kind, key, _, count, place in part if kind == Kind.MEAN.name} for part in parts]
    return total_counts(means)


def combine(parts: Sequence[Part], samples: Sequence[float]) -> float:
    """Returns the value on the global batch. Constants that differ between ranks are weighted by their `samples`."""
    if is_constant(parts) and all(part == parts[0] for part in parts):
        return sum(value for _, _, value, *_ in parts[0])  # a weighted mean would round it
    weights = samples if sum(samples) else [1] * len(parts)
    value = 0.0
    for part, weight, totals in zip(parts, weights, totals_of(parts), strict=True):
        for kind, key, own, count, _ in part:
            if kind == Kind.SUM.name:
                value += own
            elif kind == Kind.MEAN.name:
                value += own * count / totals[key] if count else 0.0
            elif weight:
                value += own * weight / sum(weights)
    return value


def is_constant(parts: Sequence[Part]) -> bool:
    """Whether the trace saw no samples in the scalar, as in a Python number."""
    return all(kind == Kind.FIXED.name for part in parts for kind, *_ in part)
