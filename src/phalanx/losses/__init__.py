"""Finds out how the loss of a whole batch follows from the losses of its micro-batches."""

from phalanx.losses.addends import Addend, Kind
from phalanx.losses.reading import Reading, guess, outline
from phalanx.losses.trace import LossTrace, is_torch_loss
from phalanx.losses.trial import Run, try_on_parts
from phalanx.losses.weighing import GlobalBatch, Term, scalar, weigh

__all__ = [
    "Addend",
    "GlobalBatch",
    "Kind",
    "LossTrace",
    "Reading",
    "Run",
    "Term",
    "guess",
    "is_torch_loss",
    "outline",
    "scalar",
    "try_on_parts",
    "weigh",
]
