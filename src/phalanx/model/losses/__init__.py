"""Finds out how the loss of a whole batch follows from the losses of its micro-batches."""

from phalanx.model.losses.addends import Addend, Addends, Kind
from phalanx.model.losses.branches import total_counts
from phalanx.model.losses.interpretation import Interpretation, guess, is_plain_mean
from phalanx.model.losses.probe import ProbeRun, Samples
from phalanx.model.losses.prober import LossProber
from phalanx.model.losses.trace import LossTrace, is_torch_loss
from phalanx.model.losses.weighting import GlobalBatch, Term, scalar, share_of, weigh

__all__ = [
    "Addend",
    "Addends",
    "GlobalBatch",
    "Interpretation",
    "Kind",
    "LossProber",
    "LossTrace",
    "ProbeRun",
    "Samples",
    "Term",
    "guess",
    "is_plain_mean",
    "is_torch_loss",
    "scalar",
    "share_of",
    "total_counts",
    "weigh",
]
