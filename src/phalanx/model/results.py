"""What a loss function may return, and what a step gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Loss:
    """A loss as a sum and the number of things summed, with metrics in the same form."""

    sum: Tensor
    count: Tensor | float
    metrics: Mapping[str, tuple[Tensor | float, Tensor | float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """Means over all micro-batches and data ranks; equal on all ranks. A mean of nothing is 0."""

    loss: float
    count: float
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """One training step; equal on all ranks. `grad_norm` is the global norm before clipping."""

    loss: float
    count: float
    grad_norm: float
    lr: float
    skipped: bool
    metrics: dict[str, float]
