"""Adds up a step's losses, counts and metrics on the device, and reads them once."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.losses import Term
from phalanx.record import recorder


@dataclass(frozen=True)
class StepTotals:
    loss: float
    count: float
    denominator: float  # of the loss: the count, or 1 if the loss is a sum
    squared_norm: float
    metrics: dict[str, float]
    may_repeat: bool = False  # whether the loss has several terms, whose counts need not stay in proportion
    true_counts: dict[str, float] | None = None  # if the terms were weighted wrongly, what the step must run again with


class MetricAccumulator:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._zero = torch.zeros((), dtype=torch.float64, device=mesh.device)
        self._sums = torch.stack([self._zero] * 3)  # loss, count, and the size of the terms that are sums
        self._metrics: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor] = {}  # of each mean: the sums of n and of n * n / weight
        self._forms: set[str] = set()
        self._refusal: str | None = None

    @property
    def report(self) -> dict[str, Any]:
        """What the other ranks must know before `total`."""
        names = {"metrics": list(self._metrics), "counts": list(self._counts), "forms": sorted(self._forms)}
        return {**names, "refusal": self._refusal}

    @property
    def own_loss(self) -> float:
        return float(self._sums[0])

    def add(self, term: Term) -> None:
        total = term.sum.detach().double()
        self._sums = self._sums + torch.stack([total, term.count, total.abs() if term.form == "sum" else self._zero])
        self._forms.add(term.form)
        self._refusal = self._refusal or term.refusal
        for name, pair in term.metrics.items():
            self._metrics[name] = self._metrics.get(name, 0) + torch.stack(pair)
        for key, count in term.counts.items():
            self._counts[key] = self._counts.get(key, 0) + torch.stack([count, count * count / (term.count + 1e-100)])

    def total(self, reports: Collection[Mapping[str, Any]], squared_norm: Tensor | None) -> StepTotals:
        return self.all_reduce(reports, squared_norm).read()

    def all_reduce(self, reports: Collection[Mapping[str, Any]], squared_norm: Tensor | None) -> "PendingTotals":
        """Sums over the ranks. Collective; a rank without samples learns the metrics' names from the others."""
        for refusal in filter(None, (report["refusal"] for report in reports)):
            raise UsageError(refusal)
        names, keys, forms = (_joined(report[part] for report in reports) for part in ("metrics", "counts", "forms"))
        norm, nothing = self._zero if squared_norm is None else squared_norm, self._zero.expand(2)
        pairs = [*(self._metrics.get(name, nothing) for name in names), *(self._counts.get(k, nothing) for k in keys)]
        vector = torch.cat([self._sums, norm[None], *pairs])
        if self._mesh.same_inputs.rank:  # it has the first one's loss, and a share of its own in the norm
            vector[:3] = vector[4:] = 0
        for group in (self._mesh.tensor, self._mesh.copies, self._mesh.pipeline):
            group.all_reduce(vector, what="sum of the loss, count and norm").wait()
        return PendingTotals(self._mesh, vector, names, keys, forms)


@dataclass(frozen=True)
class PendingTotals:
    """A step's totals on the device, for which the host has not yet waited."""

    mesh: Mesh
    vector: Tensor  # loss, count, size of the sums, squared norm; then a pair for each metric and for each mean
    names: list[str]
    keys: list[str]
    forms: list[str]

    @property
    def has_one_form(self) -> bool:
        """Whether only the counts of its means can keep the step from its update."""
        return len(self.forms) == 1 or {"mean", "means", "fixed"}.issuperset(self.forms)

    def gradient_scale(self, divisor: float, loss_scale: float, max_norm: float | None) -> Tensor:
        """Computes the update's factor on the device, if `has_one_form`. It is NaN unless the update is surely due."""
        count, squared = self.vector[1], self.vector[3]
        denominator = torch.ones_like(count) if self.forms == ["sum"] else count
        scale = torch.div(divisor, denominator * loss_scale)
        norm = squared.sqrt() * scale
        is_due = (norm < math.inf) & (count > 0)
        if self.keys and "pair" not in self.forms:  # as in `_true_counts`, with less room for rounding
            sums = self.vector[4 + 2 * len(self.names) :].view(-1, 2)
            totals, squares = (sums if {"means", "mixed"} & set(self.forms) else sums.sum(0)).unbind(-1)
            is_due &= (squares * count <= totals * totals * (1 + 1e-12)).all()
        if max_norm is not None:
            scale = scale * torch.div(max_norm, norm + 1e-6).clamp(max=1.0)
        return torch.where(is_due, scale, math.nan)

    def read(self) -> StepTotals:
        with recorder.waiting():
            vector = self.vector.cpu()
        return self.parse(vector)

    def parse(self, vector: Tensor) -> StepTotals:
        """Takes the vector's copy on the CPU. Collective."""
        names, keys, forms = self.names, self.keys, self.forms
        if self.mesh.has_idle_ranks:
            self.mesh.host.broadcast(vector, 0, what="broadcast of the result to idle ranks").wait()
        loss, count, summed, squared = vector[:4].tolist()
        read = vector[4:].view(-1, 2).tolist()
        if "sum" in forms and ("pair" in forms or ("mean" in forms and "mixed" not in forms and summed > 0)):
            raise UsageError(
                "the loss is a sum for some micro-batches and a mean for others; use one reduction for all, or "
                "return a pair (sum, count)"
            )
        metrics = {name: _mean(*pair) for name, pair in zip(names, read, strict=False)}
        denominator, may_repeat = 1.0 if forms == ["sum"] else count, "means" in forms or "mixed" in forms
        true_counts = _true_counts(dict(zip(keys, read[len(names) :], strict=True)), count, set(forms))
        return StepTotals(_mean(loss, denominator), count, denominator, squared, metrics, may_repeat, true_counts)


def _true_counts(sums: Mapping[str, list[float]], weight: float, forms: set[str]) -> dict[str, float] | None:
    """Returns each mean's total count, or None if the counts were in proportion to the weights.

    That is the case when the Cauchy-Schwarz inequality is an equality.
    """
    if "pair" in forms:
        return None
    if not forms & {"means", "mixed"}:  # a single mean is the same one wherever the script computes it
        sums = {key: [sum(column) for column in zip(*sums.values(), strict=True)] for key in sums}
    is_uneven = any(
        total and (not weight or square * weight > total**2 * (1 + 1e-11)) for total, square in sums.values()
    )
    differ = ("sum" in forms and len(forms) > 1) or ("mixed" in forms and bool(forms & {"mean", "means"}))
    return {key: total for key, (total, _) in sums.items()} if is_uneven or differ else None


def _joined(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _mean(total: float, count: float) -> float:
    return total / count if count else 0.0
