"""Turns the loss that a rank computed on its samples into its part of the loss that one process would have computed.

A trainer's loss function cannot be run twice, since it logs and communicates. So it is traced once, and the ranks
exchange the counts of its means between forward and backward.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.integrations.loader import Share
from phalanx.integrations.ranks import DataLayout, LoopRanks
from phalanx.model.batch import tensors_of
from phalanx.model.losses import Addend, Addends, Kind, LossTrace, guess
from phalanx.model.losses.interpretation import Interpretation, call_site, first_problem
from phalanx.model.objective import router_losses

_REFUSAL = (
    "the loss cannot be put together from the ranks' shares of a batch, since it {}. To compute it on each rank's "
    "samples by themselves, as DDP does, set sync_batch_norm: false"
)


class Constant(int):
    """A divisor that is known not to count samples, such as the number of accumulation steps."""


class SharedLoss(LossTrace):
    """Traces one rank's loss, in a `with` block. Its methods that return a share are collective."""

    def __init__(self, share: Share, ranks: LoopRanks, layout: DataLayout, *, allows_coupling: bool) -> None:
        super().__init__(share.own)
        self._share, self._ranks, self._layout, self._allows_coupling = share, ranks, layout, allows_coupling
        self.is_paused = False
        self.global_count: Tensor | None = None  # of the whole step, which the loss may divide by

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return function(*args, **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    @contextmanager
    def in_language_model(self) -> Iterator[None]:
        """Follows only scalars, since following each call of such a model would be slow."""
        followed, self.follows_tensors = self.follows_tensors, False
        try:
            yield
        finally:
            self.follows_tensors = followed

    def note_output(self, output: Any, inputs: Mapping[str, Any]) -> None:
        """Declares what the trace cannot see in a transformers output: a router's loss, and a fused cross-entropy."""
        with self.paused():
            self.mark_as_samples(tensors_of(output))
            if not isinstance(output, Mapping):
                return
            of_routers = set()
            for value in router_losses(output):
                of_routers |= {addend.key for addend in self.addends(value)}
                self.declare(value, [Addend(Kind.FIXED, value.reshape(()).float())])
            if not (isinstance(loss := output.get("loss"), Tensor) and loss.numel() == 1):
                return
            addends = []
            for addend in self.addends(loss):
                if addend.key in of_routers - {"unknown"}:
                    addend = Addend(Kind.FIXED, addend.value)
                elif addend.key == "unknown" and inputs.get("num_items_in_batch") is not None:
                    addend = replace(addend, kind=Kind.SUM)
                addends.append(addend)
            self.declare(loss, addends)

    def count_of_mean(self, value: Tensor) -> float | None:
        """Returns the denominator if `value` is one mean over this rank's samples."""
        if self.is_paused or value.dim():
            return None
        with self.paused():
            first, *others = self.addends(value)
            return float(first.count) if first.kind is Kind.MEAN and not others else None

    def share_of(self, loss: Tensor, *, is_only_logged: bool = False) -> Tensor:
        """Returns this rank's part of the global batch's loss. The ranks' parts add up to it."""
        with self.paused():
            addends, refusal = self._interpret(loss)
            means = [addend for addend in addends if addend.kind is Kind.MEAN]
            counts = {mean.key: float(mean.count) for mean in means}
            reports = self._layout.of_shares(self._ranks.sync.synchronize("the loss", [counts, refusal]))
            if not is_only_logged and (problem := next((problem for _, problem in reports if problem), None)):
                raise UsageError(_REFUSAL.format(problem))
            totals: Counter[str] = Counter()
            for each, _ in reports:
                totals.update(each)
            if all(len(each) <= 1 for each, _ in reports):  # a single mean is the same one wherever it is computed
                totals = Counter(dict.fromkeys(counts, sum(totals.values())))
            share = loss.new_zeros((), dtype=torch.float32)
            for addend in addends:
                if addend.kind is Kind.SUM:
                    share = share + addend.value
                elif addend.kind is Kind.FIXED:
                    share = share + addend.value * (self._share.own / self._share.total)
                elif counts[addend.key]:
                    share = share + addend.value * (counts[addend.key] / totals[addend.key])
            return share

    def _interpret(self, loss: Tensor) -> tuple[Addends, str | None]:
        if loss.numel() != 1:
            raise UsageError(f"the loss should be a scalar, not a tensor of shape {tuple(loss.shape)}")
        if self.global_count is not None and self.numbers_read:
            self.numbers_read.discard(count := float(self.global_count))
        else:
            count = None

        def counting(divisors: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(each for each in divisors if not isinstance(each, Constant) and each != count)

        self.declare(loss, [replace(addend, divisors=counting(addend.divisors)) for addend in self.addends(loss)])
        interpretation, addends = guess(loss, self, self._share.own), self.addends(loss)
        sites = [call_site(addend) for addend in addends if addend.problem]
        is_loop = len(set(sites)) < len(sites)  # over the samples, each with a loss of its own
        if self._share.own > 1 and not is_loop and (problem := first_problem(addends)):
            interpretation = Interpretation(refusal=problem)
        is_whole = self._allows_coupling or self._share.own == self._share.total
        return interpretation.apply(loss, self, self._share.own), None if is_whole else interpretation.refusal
