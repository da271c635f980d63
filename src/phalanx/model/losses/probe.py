"""Runs a loss on two parts of a batch and on both together, and finds the interpretation on which the three agree.

That tells a length from a constant, and finds losses that couple samples in ways that a trace does not show. The
experiments join the samples to altered copies of themselves, join the micro-batch to earlier ones, and split it in two.
Only the last can separate a group of samples that the script keeps together.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.model.batch import map_leaves, tensors_of
from phalanx.model.losses.addends import RATIOS, Kind, of_batch
from phalanx.model.losses.interpretation import Interpretation, call_site, first_problem, guess
from phalanx.model.losses.trace import LossTrace
from phalanx.runtime.rng import generator_states

_MAX_ELEMENTS = 2**25  # in the samples that are probed; two more copies of an LLM's logits would not fit
_COUPLED = "is not the sum or the mean of what it gives on parts of a batch"
_FEEDBACK = "depends on a sum or a mean over samples that it reads as a Python number or compares with a threshold"
_POOLS = "computes with a sum or a mean over the samples"
_REMEMBERS = "depends on what it keeps from the samples of earlier batches, such as a moving average or a count"
_DISTORTION = 1024.0


class ProbeRun(NamedTuple):
    loss: Tensor
    trace: LossTrace
    samples: int


class Samples(NamedTuple):
    """The arguments of a loss for some samples."""

    scalable: Any  # values that a probe may alter, such as the model's output
    fixed: Any  # those that it may not, such as the target
    size: int

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in tensors_of([self.scalable, self.fixed]) if _has_samples(tensor)]

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    def can_be_split(self, real: ProbeRun) -> bool:
        return bool(self.tensors) and all(_can_be_split(tensor, real) for tensor in self.tensors)

    def part(self, start: int, stop: int) -> "Samples":
        def take(leaf: Any) -> Any:
            if _has_samples(leaf):
                each = len(leaf) // self.size
                rows = slice(start * each, stop * each)
                return leaf.rows_for_probe(rows) if hasattr(leaf, "rows_for_probe") else leaf[rows]
            return leaf[start:stop] if self._is_column(leaf) else leaf

        return Samples(map_leaves(take, self.scalable), map_leaves(take, self.fixed), stop - start)

    @property
    def can_be_scaled(self) -> bool:
        return any(_has_samples(tensor) and tensor.is_floating_point() for tensor in tensors_of(self.scalable))

    def scaled(self) -> "Samples":
        def scale(leaf: Any) -> Any:
            return leaf * 0.5 if _has_samples(leaf) and leaf.is_floating_point() else leaf

        return self._replace(scalable=map_leaves(scale, self.scalable))

    def rolled(self) -> "Samples":
        """Returns samples that predict another class. Where there are only integers, their tokens are rotated."""

        def roll(leaf: Any) -> Any:
            return leaf.roll(1, -1) if _has_samples(leaf) and (leaf.is_floating_point() or rolls_tokens) else leaf

        rolls_tokens = not self.can_be_scaled
        return self._replace(scalable=map_leaves(roll, self.scalable))

    def after(self, *earlier: "Samples") -> "Samples":
        """Returns a copy of the earlier samples followed by these. What has no samples is taken from these."""

        def join(leaf: Any, *others: Any) -> Any:
            if _has_samples(leaf):
                return torch.cat([*others, leaf])
            return [text for column in (*others, leaf) for text in column] if self._is_column(leaf) else leaf

        scalable, fixed = map_leaves(join, [self.scalable, self.fixed], *([e.scalable, e.fixed] for e in earlier))
        return Samples(scalable, fixed, self.size + sum(each.size for each in earlier))

    def _is_column(self, leaf: Any) -> bool:
        return isinstance(leaf, list | tuple) and len(leaf) == self.size


# Runs the loss under the trace.
Compute = Callable[[Samples, LossTrace], Tensor]
# Undoes the side effects of the runs inside it.
Scope = Callable[[], AbstractContextManager[Any]]
_Experiment = tuple[ProbeRun | None, ProbeRun | None, ProbeRun | None]  # two parts, and both together


class _NotRepeatable(Exception):
    """The loss gave two results for the same parts, without drawing random numbers."""

    def __init__(self, parts: Sequence[Samples], fallback: Interpretation) -> None:
        self.parts, self.fallback = parts, fallback


@torch.no_grad()
def probe_loss(
    compute: Compute,
    real: ProbeRun,
    batch: Samples,
    earlier: Sequence[Samples],
    device: torch.device,
    scope: Scope,
    *,
    allows_state: bool,
) -> Interpretation:
    """Interprets a loss by experiment. `real` is its run on `batch`, and `earlier` are micro-batches before that."""
    try:
        with scope():
            return _probe(compute, real, batch, earlier, device)
    except _NotRepeatable as found:
        if _remembers_samples(compute, found.parts, scope):
            return found.fallback if allows_state else Interpretation(refusal=_REMEMBERS)

    def from_same_state(samples: Samples, trace: LossTrace) -> Tensor:
        with scope():
            return compute(samples, trace)

    try:  # it may only count its calls, as for a warm-up
        return _probe(from_same_state, real, batch, earlier, device)
    except _NotRepeatable as found:
        return found.fallback


def _remembers_samples(compute: Compute, parts: Sequence[Samples], scope: Scope) -> bool:
    """Whether the loss of `parts` depends on which samples the calls before it got. Each rank would have its own."""

    def after(*history: Sequence[Samples]) -> ProbeRun | None:
        with scope():
            has_run = all(_run(compute, *each) for each in history)
            return _run(compute, *parts) if has_run else None

    doubled, last = [*parts, *(part.scaled() for part in parts)], parts[-1]
    altered = [last.part(0, 1) if len(parts) > 1 or last.size > 1 else last.rolled()]
    usual, again, other = after(parts, parts), after(parts, parts), after(doubled, altered) or after(doubled, doubled)
    if not (usual and again and other and math.isclose(usual.loss, again.loss, rel_tol=1e-6)):
        return False
    return not math.isclose(usual.loss, other.loss, rel_tol=1e-5)


def _probe(
    compute: Compute, real: ProbeRun, batch: Samples, earlier: Sequence[Samples], device: torch.device
) -> Interpretation:
    fallback = guess(*real)
    if fallback.refusal == RATIOS or not batch.can_be_split(real):
        return fallback
    fitting = _MAX_ELEMENTS * batch.size // max(batch.elements, 1)
    used = batch.size if fitting >= batch.size else fitting - fitting % 2
    has_values = all(type(tensor) is Tensor or hasattr(tensor, "rows_for_probe") for tensor in batch.tensors)
    if not used or not has_values:  # as logits that are split over ranks have not
        return _probe_shapes(compute, real, batch) or fallback
    if real.trace.largest_tensor > max(batch.elements, _MAX_ELEMENTS):  # the probe runs a model that makes such tensors
        used, earlier = min(used, 2), ()
    batch = batch.part(0, used)
    pooled = _experiment(compute, real, batch, earlier, device) if earlier else None
    return pooled or _experiment(compute, real, batch, (), device) or fallback


def _run(compute: Compute, *parts: Samples, distortions: Mapping[str, float] | None = None) -> ProbeRun | None:
    """Runs the loss on a copy of the parts, joined. Returns None if that fails."""
    trace = LossTrace(size := sum(part.size for part in parts))
    trace.distortions = distortions or {}
    try:
        loss = compute(parts[-1].after(*parts[:-1]), trace)
    except (Exception, SystemExit):  # the script's code never promised to accept these samples
        return None
    return ProbeRun(loss, trace, size) if math.isfinite(loss) else None


def _experiment(
    compute: Compute, real: ProbeRun, batch: Samples, earlier: Sequence[Samples], device: torch.device
) -> Interpretation | None:
    """Returns the first interpretation that fits all experiments, or a refusal. None if the loss does not run."""
    run, parts = partial(_run, compute), [*earlier, batch]
    scaled = [part.scaled() for part in parts]
    states = generator_states(device), random.getstate()
    first = run(*parts)
    is_random = states != (generator_states(device), random.getstate())
    second, both = run(*scaled), run(*parts, *scaled)
    if not (first and second and both):
        return None
    fallback, problem = guess(*real), first_problem(real.trace.addends(real.loss))
    # A sum of nothing shows no growth in its count, so there the trace decides.
    empty = {call_site(addend) for addend in of_batch(first.trace.addends(first.loss)) if addend.value == 0}
    undecided = {site: number for site, number in fallback.lengths.items() if site in empty}
    traced = Interpretation(lengths=undecided | _lengths(first, both))
    untested = fallback if fallback.overall or problem else traced
    if is_random:
        return untested

    own = run(batch) if earlier else first
    experiments: list[_Experiment] = [(first, second, both), _halves(compute, real, batch, own)]
    if earlier:
        experiments.append((run(*earlier, batch.part(0, 0)), own, first))  # all with the scalars of `batch`
    elif batch.size == 1:
        # One sample of tokens gives samples that differ too little to overrule the trace of two.
        if not batch.can_be_scaled and (refusal := _traced_coupling(both)):
            return Interpretation(refusal=refusal)
        rolled = batch.rolled()
        experiments.append((first, run(rolled), run(batch, rolled)))
    again = run(*parts)  # after other samples, which may have left something in the loss's variables
    if not again or not math.isclose(first.loss, again.loss, rel_tol=1e-6):
        raise _NotRepeatable(parts, untested)
    complete = [((left, right), whole) for left, right, whole in experiments if left and right and whole]
    for interpretation in _candidates(traced, problem, first, both):
        if all(_fits(interpretation, *experiment) for experiment in complete):
            feeds_back = _feeds_statistic_back(compute, real, parts, first, both)
            return Interpretation(refusal=_FEEDBACK) if feeds_back else interpretation
    return Interpretation(refusal=problem or _COUPLED)


def _traced_coupling(run: ProbeRun) -> str | None:
    return guess(*run).refusal or (_POOLS if run.trace.transforms_pooled else None)


def _halves(compute: Compute, real: ProbeRun, batch: Samples, whole: ProbeRun | None) -> _Experiment:
    """Splits a micro-batch, if possible between pairs. One that is a single pair or triplet gives no experiment."""
    is_opaque = any(addend.kind is Kind.UNKNOWN and not addend.problem for addend in real.trace.addends(real.loss))
    middle = batch.size // 2 if is_opaque or batch.size < 4 else batch.size // 4 * 2
    if not middle or not whole:
        return None, None, None
    left, right = _run(compute, batch.part(0, middle)), _run(compute, batch.part(middle, batch.size))
    if (
        left
        and right
        and batch.size < 4
        and (_empty_reductions(left) & _empty_reductions(right)) - _empty_reductions(whole)
    ):
        return None, None, None
    return left, right, whole


def _empty_reductions(run: ProbeRun) -> set[str]:
    return {addend.key for addend in of_batch(run.trace.addends(run.loss)) if addend.count == 0}


def _feeds_statistic_back(
    compute: Compute, real: ProbeRun, parts: Sequence[Samples], first: ProbeRun, doubled: ProbeRun
) -> bool:
    """Whether the loss changes if Python code sees other values of the batch's statistics.

    Values alone cannot show that: `loss / loss.item()` is always 1, and a threshold may not have been crossed yet.
    A call site that runs more often for more samples reads single samples, which is harmless.
    """
    reads, more = first.trace.scalars_read, doubled.trace.scalars_read
    sites = [site for site in real.trace.statistics_read if reads[site] == more[site]]
    for factor in (_DISTORTION, 1 / _DISTORTION) if sites else ():
        run = _run(compute, *parts, distortions=dict.fromkeys(sites, factor))
        if run and not math.isclose(run.loss, first.loss, rel_tol=1e-3, abs_tol=1e-6):
            return True
    return False


def _probe_shapes(compute: Compute, real: ProbeRun, batch: Samples) -> Interpretation | None:
    """Probes on the meta device, which takes no memory and still tells a length from a constant."""
    addends = real.trace.addends(real.loss)
    if first_problem(addends) or guess(*real).overall or not any(addend.kind is Kind.SUM for addend in addends):
        return None

    def run(times: int) -> ProbeRun:
        def on_meta(leaf: Any) -> Any:
            if not _has_samples(leaf):
                return leaf
            return torch.empty(times * len(leaf), *leaf.shape[1:], dtype=leaf.dtype, device="meta")

        trace = LossTrace(size := times * batch.size)
        samples = Samples(map_leaves(on_meta, batch.scalable), map_leaves(on_meta, batch.fixed), size)
        return ProbeRun(compute(samples, trace), trace, size)

    try:
        return Interpretation(lengths=_lengths(run(1), run(2)))
    except Exception:  # it needs values
        return None


def _has_samples(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0 and not isinstance(leaf, nn.Parameter)


def _can_be_split(tensor: Tensor, real: ProbeRun) -> bool:
    """Whether the samples surely lie along the first dimension. An RNN's lie along the second."""
    if tensor.layout != torch.strided or len(tensor) % real.samples:
        return False
    may_be_second = tensor.dim() > 2 and tensor.shape[1] == real.samples
    return not may_be_second or (len(tensor) == real.samples and not real.trace.reduces_single_samples)


def _lengths(small: ProbeRun, large: ProbeRun) -> dict[str, Any]:
    """Finds the Python numbers that grew with the batch."""
    before = {addend.key: addend for addend in of_batch(small.trace.addends(small.loss))}
    lengths = {}
    for addend in of_batch(large.trace.addends(large.loss)):
        earlier = before.get(addend.key, addend)
        if addend.factor != earlier.factor:
            lengths[call_site(addend)] = "factor"
        if addend.divisors != earlier.divisors:
            lengths[call_site(addend)] = "divisor"
    return lengths


def _candidates(
    traced: Interpretation, problem: str | None, small: ProbeRun, large: ProbeRun
) -> Iterator[Interpretation]:
    keys = [[addend.key for addend in of_batch(run.trace.addends(run.loss))] for run in (small, large)]
    if not problem and keys[0] == keys[1]:  # a loop over the samples has more addends in a larger batch
        yield traced
    yield Interpretation(overall=Kind.MEAN)
    yield Interpretation(overall=Kind.SUM)


def _fits(interpretation: Interpretation, parts: Sequence[ProbeRun], whole: ProbeRun) -> bool:
    """Whether the losses of the parts, put together as a step would, give that of the whole."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for run in parts:
        for addend in interpretation.apply(*run):
            if addend.kind is Kind.MEAN:
                sums[addend.key] += float(addend.value) * float(addend.count)
                counts[addend.key] += float(addend.count)
            else:
                weight = 1 if addend.kind is Kind.SUM else run.samples / whole.samples
                sums[addend.kind.name] += float(addend.value) * weight
    values = [total / (counts.get(key) or 1) for key, total in sums.items()]
    size = sum(map(abs, values)) + max(abs(float(run.loss)) for run in parts)
    tolerance = 2e-2 if whole.trace.has_16_bit_results else 1e-4
    return abs(sum(values) - float(whole.loss)) <= tolerance * size + 1e-6
