"""Turns the loss that a rank computed on its samples into its part of the loss that one process would have computed.

The loss is traced, and the ranks exchange the counts of its means between forward and backward.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from phalanx.errors import UsageError
from phalanx.integrations import scalars
from phalanx.integrations.loader import Share
from phalanx.integrations.ranks import DataLayout, LoopRanks
from phalanx.model.batch import tensors_of
from phalanx.model.losses import Addend, Interpretation, Kind, LossTrace, ProbeRun, guess, share_of, total_counts
from phalanx.model.losses.interpretation import call_site, first_problem
from phalanx.model.losses.quiet_blocks import BlockTrace
from phalanx.model.router_loss import router_losses
from phalanx.runtime.attributes import overriding

_REFUSAL = (
    "the loss cannot be put together from the ranks' shares of a batch, since it {}. To compute it on each rank's "
    "samples by themselves, as DDP does, set sync_batch_norm: false"
)


class Constant(int):
    """A divisor that is known not to count samples, such as the number of accumulation steps."""


def in_language_model(trace: LossTrace) -> AbstractContextManager[None]:
    """Follows only scalars, since following each call of such a model would be slow."""
    return overriding(trace, "follows_tensors", False)


def note_output(trace: LossTrace, output: Any, inputs: Mapping[str, Any]) -> None:
    """Declares what the trace cannot see in a transformers output: a router's loss, and a fused cross-entropy."""
    with trace.paused():
        trace.mark_as_samples(tensors_of(output))
        if not isinstance(output, Mapping):
            return
        for value in router_losses(output, of_whole=True):
            trace.declare(value, [Addend(Kind.FIXED, value.reshape(()).float())])
        if not (isinstance(loss := output.get("loss"), Tensor) and loss.numel() == 1):
            return
        addends = []
        for addend in trace.addends(loss):
            if addend.key == "unknown" and inputs.get("num_items_in_batch") is not None:
                addend = replace(addend, kind=Kind.SUM)
            addends.append(addend)
        trace.declare(loss, addends)


class SharedLoss(BlockTrace):
    """Traces one rank's loss, in a `with` block. Its methods that return a share are collective."""

    def __init__(self, share: Share, ranks: LoopRanks, layout: DataLayout, *, allows_coupling: bool) -> None:
        super().__init__(share.own)
        self._share, self._ranks, self._layout = share, ranks, layout
        self._allows_coupling, self._refusal = allows_coupling, ""
        self._probed: Interpretation | None = None  # it also holds for the loss that a step returns
        self.is_whole = share.own == share.total
        self.global_count: Tensor | None = None  # of the whole step, which the loss may divide by

    def describe(self, value: Any) -> scalars.Part | None:
        """Returns this rank's part if `value` is a floating-point scalar made of sums and means over its samples."""
        if self.is_paused or not isinstance(value, Tensor):
            return None
        with self.paused():
            if value.dim() or not value.is_floating_point():
                return None
            kinds = {addend.kind for addend in self.addends(value)}
            if Kind.UNKNOWN in kinds or kinds <= {Kind.FIXED}:
                return None
            run = ProbeRun(value, self, self._share.own)
            return scalars.describe([guess(*run).apply(*run)], value.device)[0]

    def share_of(self, loss: Tensor, *, is_only_logged: bool = False) -> Tensor:
        """Returns this rank's part of the global batch's loss. The ranks' parts add up to it."""
        with self.paused():
            self.settle(loss, lambda _: self._probed if is_only_logged else None)
            addends, refusal, self._refusal = self.addends(loss), self._refusal, ""
            means = (addend for addend in addends if addend.kind is Kind.MEAN)
            counts = {mean.key: [float(mean.count), mean.place and mean.place.describe()] for mean in means}
            reports = self._layout.of_shares(self._ranks.sync.synchronize("the loss", [counts, refusal]))
            if not is_only_logged and (problem := next((problem for _, problem in reports if problem), None)):
                raise UsageError(_REFUSAL.format(problem))
            by_share = [each for each, _ in reports]
            totals = total_counts(by_share)[by_share.index(counts)]
            return share_of(addends, self._share.own / self._share.total, totals, loss.device)

    def settle(self, loss: Tensor, probe: Callable[[ProbeRun], Interpretation | None]) -> None:
        """Declares the addends of `loss`, as `probe` finds them or else by the trace alone. Call it while paused."""
        if loss.numel() != 1:
            raise UsageError(f"the loss should be a scalar, not a tensor of shape {tuple(loss.shape)}")
        if self.global_count is not None and self.numbers_read:
            self.numbers_read.discard(count := float(self.global_count))
        else:
            count = None

        def counting(divisors: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(each for each in divisors if not isinstance(each, Constant) and each != count)

        self.declare(loss, [replace(addend, divisors=counting(addend.divisors)) for addend in self.addends(loss)])
        run = ProbeRun(loss, self, self._share.own)
        found = probe(run)
        interpretation, self._probed = found or _guess_warily(run), found or self._probed
        self.declare(loss, [replace(addend, divisors=()) for addend in interpretation.apply(*run)])
        self.reduces_single_samples = False
        if not (self._allows_coupling or self.is_whole):
            self._refusal = self._refusal or interpretation.refusal or ""


def _guess_warily(run: ProbeRun) -> Interpretation:
    """Without a probe, a problem is overruled only by a loop over the samples, each with a loss of its own."""
    addends = run.trace.addends(run.loss)
    sites = [call_site(addend) for addend in addends if addend.problem]
    if sites and len(set(sites)) == len(sites):
        return Interpretation(refusal=first_problem(addends))
    return guess(*run)
