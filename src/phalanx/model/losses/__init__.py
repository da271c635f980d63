"""Finds out how the loss of a whole batch follows from the losses of its micro-batches."""

from phalanx.model.losses.addends import Addend, Kind
from phalanx.model.losses.interpretation import Interpretation, guess, outline
from phalanx.model.losses.probe import ProbeRun, probe_loss
from phalanx.model.losses.trace import LossTrace, is_torch_loss
from phalanx.model.losses.weighting import GlobalBatch, Term, scalar, weigh

__all__ = [
    "Addend",
    "GlobalBatch",
    "Interpretation",
    "Kind",
    "LossTrace",
    "ProbeRun",
    "Term",
    "guess",
    "is_torch_loss",
    "outline",
    "probe_loss",
    "scalar",
    "weigh",
]
