"""Says whether a step of the layout is that of plain PyTorch, and if not, what differs first.

A fault spoils whatever is computed after it. So the loss comes first, and then the gradients in the order of the
backward pass: the first that differs is the nearest to the fault.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from phalanx.errors import counted
from phalanx.finetune.check.measurement import StepMeasurement, norm

LOSS_TOLERANCE = 2e-5
GRADIENT_TOLERANCE = 1e-3  # of a parameter's own gradient
_NOISE = 1e-6  # of the whole gradient: some are zero but for rounding, such as that of a key's bias
_MAX_SHOWN = 8


class GradientGap(NamedTuple):
    """The norms of one parameter's gradient, and of its error."""

    name: str
    size: float  # in plain PyTorch
    error: float  # of the difference
    allowed: float
    is_trained: bool

    @property
    def differs(self) -> bool:
        return not self.error <= self.allowed

    @property
    def share(self) -> float:
        """The error as a share of the gradient, or of the noise's level where the gradient is below it."""
        return GRADIENT_TOLERANCE * self.error / self.allowed if self.allowed else self.error


class Difference(NamedTuple):
    text: str
    is_in_forward: bool = False


def losses_agree(found: float, expected: float) -> bool:
    return math.isclose(found, expected, rel_tol=LOSS_TOLERANCE, abs_tol=LOSS_TOLERANCE)


def gaps(found: Mapping[str, Tensor], expected: Mapping[str, Tensor | None]) -> list[GradientGap]:
    """Compares each parameter's gradient, in the order of `expected`."""
    sizes = {name: 0.0 if gradient is None else norm(gradient) for name, gradient in expected.items()}
    noise = _NOISE * math.hypot(*sizes.values())
    return [
        GradientGap(
            name,
            sizes[name],
            norm(found[name] if gradient is None else found[name] - gradient),
            GRADIENT_TOLERANCE * sizes[name] + noise,
            gradient is not None,
        )
        for name, gradient in expected.items()
    ]


def first_difference(measured: StepMeasurement, loss: float, gaps: Sequence[GradientGap]) -> Difference | None:
    result, whole = measured.result, math.hypot(*(gap.size for gap in gaps))
    if not losses_agree(result.loss, loss):
        return Difference(f"the loss is {result.loss:.6f}, and {loss:.6f} in plain PyTorch", is_in_forward=True)
    if result.skipped:
        return Difference("the layout's gradient is not finite, and that of plain PyTorch is")
    for gap in gaps:
        if gap.differs:
            return Difference(f"{gap.name} is the first parameter, from the loss backwards, whose gradient differs")
        for rank, norms in enumerate(measured.norms):
            if not abs(norms[gap.name] - gap.size) <= gap.allowed:
                return Difference(
                    f"{gap.name} is the first parameter, from the loss backwards, whose gradient differs: it is right "
                    f"on rank 0, but on rank {rank} its norm is {norms[gap.name]:.6g} instead of {gap.size:.6g}"
                )
    if not math.isclose(result.grad_norm, whole, rel_tol=GRADIENT_TOLERANCE):
        return Difference(
            f"every gradient agrees, but their norm, which clipping uses, is {result.grad_norm:.6g}, "
            f"and {whole:.6g} in plain PyTorch"
        )
    return None


def report(step: int, measured: StepMeasurement, loss: float, gaps: Sequence[GradientGap]) -> Iterator[str]:
    result, whole = measured.result, math.hypot(*(gap.size for gap in gaps))
    head = f"step {step}: loss {result.loss:.6f} (plain {loss:.6f}), norm {result.grad_norm:.6g} (plain {whole:.6g})"
    differing = [gap for gap in gaps if gap.differs]
    gradients = counted(sum(gap.is_trained or gap.differs for gap in gaps), "gradient")
    if result.skipped:  # no weight has moved, so no gradient was read
        yield head
    elif not differing:
        yield f"{head}, {gradients} within {max(gap.share for gap in gaps):.1e}"
    else:
        yield f"{head}, differences in {len(differing):,} of {gradients}; from the loss backwards:"
        for gap in differing[:_MAX_SHOWN]:
            found = measured.norms[0][gap.name]
            yield f"  {gap.name}: norm {found:.4g} (plain {gap.size:.4g}), difference {gap.error:.4g}"
        if rest := differing[_MAX_SHOWN:]:
            yield f"  and {len(rest):,} more"
