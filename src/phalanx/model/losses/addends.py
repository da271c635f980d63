"""Represents a scalar as a sum of addends, and does arithmetic on them.

The loss of a whole batch follows from its micro-batches' if each addend is a sum over samples, a mean with a known
count, or independent of the batch. Any other function of these has a `problem`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from phalanx.model.losses.branches import Place

# A problem that no probe can rule out, since it shows only where the parts of a batch have different masks.
RATIOS = "divides sums over the samples by other such sums, for each class or position"
_EPSILON = 1e-4  # an added number up to this only guards a division


class NotAFloor(int):
    """A divisor of 1 that cannot be the `max(count, 1)` of no elements."""


class Kind(Enum):
    SUM = auto()
    MEAN = auto()
    FIXED = auto()  # the same for any batch, such as a penalty on the weights
    UNKNOWN = auto()  # computed where the trace could not see it, or in a way that it cannot follow


@dataclass(frozen=True)
class Addend:
    kind: Kind
    value: Tensor | float
    key: str = ""  # where in the script it was reduced; the same in every micro-batch and on every rank
    count: Tensor | float = 1.0  # a mean's denominator; a sum's number of elements
    follows_data: bool = False  # whether the count depends on values, as that of a mask does
    factor: float = 1.0  # the product of the Python numbers that it was multiplied by
    divisors: tuple[float, ...] = ()  # those that it was divided by; a length looks like any other number
    problem: str | None = None
    inverse_of: "Addends | None" = None
    function_of: "tuple[str, Addends] | None" = None  # it is a multiple of this torch function of these
    place: Place | None = None  # of its reduction, among the branches that the loss took


Addends = Sequence[Addend]


def of_batch(addends: Addends) -> list[Addend]:
    """Returns the addends that depend on the batch."""
    return [addend for addend in addends if addend.kind is not Kind.FIXED]


def needs_gradient(addends: Addends) -> bool:
    return any(isinstance(addend.value, Tensor) and addend.value.requires_grad for addend in addends)


def total(addends: Addends) -> Tensor | float:
    return sum((addend.value for addend in addends[1:]), addends[0].value) if addends else 0.0


def add(left: Addends, right: Addends) -> Addends:
    def is_guard(addend: Addend) -> bool:
        return not isinstance(addend.value, Tensor) and abs(addend.value) <= _EPSILON

    return [addend for addend in (*left, *right) if not is_guard(addend)]


def times(addends: Addends, by: Tensor | float) -> Addends:
    if isinstance(by, Tensor):
        return [replace(each, value=each.value * by, inverse_of=None) for each in addends]
    if by == 0:  # as in `logits.sum() * 0`, which keeps the graph of a micro-batch without labels
        return [Addend(Kind.FIXED, total(addends) * 0)]
    return [replace(each, value=each.value * by, factor=each.factor * by) for each in addends]


def multiply(left: Addends, right: Addends) -> Addends | None:
    """Returns the product, or None if it is not a sum of addends."""
    for one, other in ((left, right), (right, left)):
        if not of_batch(other):
            return times(one, total(other))
        if len(other) == 1 and other[0].inverse_of is not None:
            return divide(times(one, other[0].factor), other[0].inverse_of)
    return None


def divide(left: Addends, right: Addends) -> Addends | None:
    """Returns the quotient, or None if it is not a sum of addends."""
    if not of_batch(right):
        if isinstance(by := total(right), Tensor):
            return times(left, 1 / by)
        return [replace(each, value=each.value / (by or 1), divisors=(*each.divisors, by)) for each in left]
    count = as_count(right)
    if count is None or any(each.kind is not right[0].kind for each in left):
        return None
    by = nonzero(torch.as_tensor(total(right)))
    return [Addend(Kind.MEAN, each.value / by, each.key, count, follows_data=True, place=each.place) for each in left]


def as_count(addends: Addends) -> Tensor | None:
    """Returns what a denominator counts, such as a mask's sum or mean, or None if it is not a count."""
    kinds = {addend.kind for addend in addends}
    if needs_gradient(addends) or not (kinds == {Kind.SUM} or (kinds == {Kind.MEAN} and len(addends) == 1)):
        return None
    return torch.as_tensor(total(addends) * (addends[0].count if kinds == {Kind.MEAN} else 1))


def nonzero(count: Tensor) -> Tensor:
    """Replaces a count of 0 by 1, so that a micro-batch without labels gives zero and not a gradient of NaN."""
    return count.masked_fill(count == 0, 1)
