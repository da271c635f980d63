"""Decides what a traced loss means, where its trace leaves a choice."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from phalanx.model.losses.addends import Addend, Addends, Kind, NotAFloor, of_batch
from phalanx.model.losses.trace import LossTrace


@dataclass(frozen=True)
class Interpretation:
    overall: Kind | None = None  # the whole loss is a sum or a mean over samples, whatever its trace says
    lengths: Mapping[str, Literal["divisor", "factor"]] = field(default_factory=dict)  # which number counts a sum
    refusal: str | None = None

    def apply(self, loss: Tensor, trace: LossTrace, samples: int) -> Addends:
        """Returns the loss's addends, of which none is unknown."""
        if self.overall or self.refusal:
            return [Addend(self.overall or Kind.MEAN, loss, "whole", samples)]
        return [self._resolve(addend, trace, samples) for addend in trace.addends(loss)]

    def _resolve(self, addend: Addend, trace: LossTrace, samples: int) -> Addend:
        if addend.kind is Kind.UNKNOWN:
            return replace(addend, kind=Kind.MEAN, count=samples)
        if addend.kind is not Kind.SUM or (number := self.lengths.get(call_site(addend))) is None:
            return addend
        count = abs(math.prod(addend.divisors) if number == "divisor" else 1 / addend.factor)
        if not addend.count:
            return replace(addend, kind=Kind.MEAN, count=0, follows_data=True)
        may_be_floor = any(each == 1 and not isinstance(each, NotAFloor) for each in addend.divisors)
        if may_be_floor and 0 in trace.numbers_read:  # `max(count, 1)` of no elements, or a true count of 1
            has_elements = torch.as_tensor(addend.value) != 0
            return replace(addend, kind=Kind.MEAN, count=has_elements * count, follows_data=True)
        follows_data = addend.follows_data or not trace.numbers_read.isdisjoint(addend.divisors)
        return replace(addend, kind=Kind.MEAN, count=count, follows_data=follows_data)


def call_site(addend: Addend) -> str:
    """Returns an addend's key without the loop iteration."""
    return addend.key.partition("#")[0]


def outline(addends: Addends) -> frozenset[tuple[str, Kind]]:
    """Returns a value that is equal for losses that were computed in the same way."""
    return frozenset((call_site(addend), addend.kind) for addend in addends)


def first_problem(addends: Addends) -> str | None:
    return next((addend.problem for addend in addends if addend.problem), None)


def is_plain_mean(loss: Tensor, trace: LossTrace, samples: int, *, allows_coupling: bool = False) -> bool:
    """Whether the trace shows means over the samples, and unless that is allowed, no tensor that may mix them."""
    kinds = {addend.kind for addend in of_batch(trace.addends(loss))}
    may_couple = trace.statistics_read or (not allows_coupling and (trace.transforms_pooled or trace.may_use_statistic))
    return kinds == {Kind.MEAN} and not may_couple and not guess(loss, trace, samples).overall


def guess(loss: Tensor, trace: LossTrace, samples: int) -> Interpretation:
    """Interprets a loss by its trace alone.

    A divisor is taken for a count if it was read from a tensor, or may come from the batch size.
    """
    addends = of_batch(trace.addends(loss))
    is_loop = len({call_site(addend) for addend in addends}) < len(addends)
    if trace.reduces_single_samples and (is_loop or first_problem(addends)):
        return Interpretation(overall=Kind.MEAN)
    if problem := first_problem(addends):
        return Interpretation(refusal=problem)

    def is_count(addend: Addend, number: float) -> bool:
        was_read = any(math.isclose(number, read, abs_tol=1e-4) or (read, number) == (0, 1) for read in numbers)
        return was_read or addend.follows_data or (trace.has_read_batch_size and round(number, 3) % samples == 0)

    numbers = trace.numbers_read
    counted = (each for each in addends if any(is_count(each, number) for number in each.divisors))
    return Interpretation(lengths={call_site(addend): "divisor" for addend in counted if addend.kind is Kind.SUM})
