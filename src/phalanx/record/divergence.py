"""Finds a lasting rise in a series of losses, for the guard and the doctor.

The calm losses give a level and a noise, both medians. A loss well above the level opens an excursion, during which
neither moves. The excursion ends in one of three ways: the loss comes back, it stays over the bar, which is a rise, or
it stays under the bar for so long that it is the new level.

Invariant: a rise begins at a step that `doubts` has held since that step was added.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

LASTING = 10  # losses, of which all but one are over the bar
_SPARSE, _SPARSE_STEPS = 4, 100  # or this many, if they span this many steps
_BACK = 3  # calm losses in a row end an excursion
_SETTLED = 200  # losses after which an excursion is the new level
_LEVEL, _NOISE = 16, 64  # the calm losses that each is taken from
_REFRESH = 8  # losses between two estimates
# The bar is over the level by the largest of these. The first keeps a loss near zero from rising by its noise.
_LEAST_RISE, _LEAST_SHARE, _DEVIATIONS = 0.5, 1 / 3, 4
_LAST = 3  # losses that judge a series which has ended


class Rise(NamedTuple):
    step: int  # where it began
    before: float
    after: float


@dataclass
class LossWatch:
    """Watches a series of losses for a lasting rise. Its fields are JSON values, and hold all of its state."""

    last: int | None = None  # the latest step
    level: float = 0.0  # the lowest since the loss last settled
    noise: float = 0.0  # a standard deviation
    calm: list[float] = field(default_factory=list)
    unweighed: int = 0  # the calm losses since the last estimate
    steps: list[int] = field(default_factory=list)  # the excursion's
    losses: list[float] = field(default_factory=list)
    left: tuple[int, float] | None = None  # a step, and the lower level that the loss left there and has not regained
    chance: float | None = None  # the loss of knowing nothing, where every job starts from it, as DPO does from ln 2

    def add(self, step: int, loss: float) -> Rise | None:
        """Reports each rise once, and then watches from the new level.

        A step that is repeated counts once, and an earlier one begins a new series. A loss that is not finite is left
        to the caller. Zeros before the first other loss are what trainers print for steps that taught nothing.
        """
        if step == self.last or not math.isfinite(loss) or not (loss or self.calm):
            return None
        if self.last is not None and step < self.last:
            self._settle([])
            self.left = None
        self.last = step
        if not self.steps and (not self.calm or loss <= self._calm_line):
            self._accept([loss])
            return None
        self.steps.append(step)
        self.losses.append(loss)
        return self._judge_excursion()

    @property
    def bar(self) -> float:
        """The threshold that the losses of a rise exceed. It is higher at first, while the noise is barely known."""
        if not self.calm:
            return math.inf
        caution = 1 if self.chance else max(1, 4 / len(self.calm) ** 0.5)
        return self.level + max(self._least_rise(self.level) * caution, _DEVIATIONS * self.noise)

    @property
    def doubts(self) -> list[int]:
        """The steps so far at which a rise may yet turn out to have begun."""
        return ([self.left[0]] if self.left else []) + self.steps[:1]

    def rising(self) -> Rise | None:
        """Returns the rise that the last few losses of a finished series are in, even though it has not lasted."""
        last = self.losses[-_LAST:]
        return Rise(self.steps[0], self.level, median(last)) if len(last) == _LAST and min(last) > self.bar else None

    @property
    def _calm_line(self) -> float:
        return self.level + max(self._least_rise(self.level) / 4, _DEVIATIONS / 2 * self.noise)

    def _judge_excursion(self) -> Rise | None:
        losses, rise = self.losses, None
        if lasted := self._over_the_bar():
            rise, self.left = Rise(self.steps[0], self.level, median(lasted)), None
            self._settle(lasted)
        elif len(losses) > _BACK and max(losses[-_BACK:]) <= self._calm_line:
            self.steps, self.losses = [], []
            self._accept(losses)
        elif len(losses) >= _SETTLED:
            step, lower = self.left = self.left or (self.steps[0], self.level)
            self._settle(losses[-_NOISE:])
            if self.level > lower + max(2 * self._least_rise(lower), _DEVIATIONS * self.noise):  # it has crept up
                rise, self.left = Rise(step, lower, self.level), None
        return rise

    def _over_the_bar(self) -> list[float]:
        """Returns the last losses if they have been over the threshold for long enough, or else none."""
        bar, losses = self.bar, self.losses
        if losses[-1] <= bar or len(losses) < _SPARSE:
            return []
        if self.steps[-1] - self.steps[-_SPARSE] >= _SPARSE_STEPS and min(losses[-_SPARSE:]) > bar:
            return losses[-_SPARSE:]
        return losses[-LASTING:] if len(losses) >= LASTING and sorted(losses[-LASTING:])[1] > bar else []

    def _settle(self, losses: list[float]) -> None:
        """Ends the excursion, and takes `losses` as the new level."""
        self.calm, self.steps, self.losses = [], [], []
        if losses:
            self.level = median(losses[-_LEVEL:])
            self._accept(losses)

    def _accept(self, losses: list[float]) -> None:
        """Adds calm losses, and now and then estimates the level and the noise again."""
        calm = self.calm
        calm += losses
        self.unweighed += len(losses)
        if self.unweighed < _REFRESH and len(calm) > _NOISE:
            return
        del calm[:-_NOISE]
        level, self.unweighed = median(calm[-_LEVEL:]), 0
        self.level = min(self.level, level) if len(calm) > _LEVEL else level
        # Unlike deviations from the level, differences do not grow with a trend. Their median is 0.95 deviations.
        self.noise = median([abs(b - a) for a, b in pairwise(calm)] or [0.0]) / 0.95
        if self.left and self.level <= self.left[1] + self._least_rise(self.left[1]) / 4:
            self.left = None

    def _least_rise(self, level: float) -> float:
        return max(_LEAST_SHARE * self.chance if self.chance else _LEAST_RISE, _LEAST_SHARE * abs(level))
