"""Runs a loss on two parts of a batch and on both together, and finds the interpretation on which the three agree.

That tells a length from a constant, and finds losses that couple samples in ways that a trace does not show. The first
experiment uses the micro-batch and a scaled copy of it, so it keeps the script's groups of samples together. The second
splits the micro-batch in two, so that the parts have different masks.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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


class ProbeRun(NamedTuple):
    loss: Tensor
    trace: LossTrace
    samples: int


# Takes values that may be scaled, values that may not, and the number of samples.
Compute = Callable[[Any, Any, int], ProbeRun]


@torch.no_grad()
def probe_loss(compute: Compute, real: ProbeRun, scalable: Any, fixed: Any, device: torch.device) -> Interpretation:
    """Interprets a loss by experiment. `real` is its run on the micro-batch that `scalable` and `fixed` hold."""
    fallback, samples = guess(*real), real.samples
    tensors = [tensor for tensor in tensors_of([scalable, fixed]) if _has_samples(tensor)]
    if fallback.refusal == RATIOS or not tensors or not all(_can_be_split(tensor, real) for tensor in tensors):
        return fallback
    fitting = _MAX_ELEMENTS * samples // max(sum(tensor.numel() for tensor in tensors), 1)
    used = samples if fitting >= samples else fitting - fitting % 2
    if not used or any(type(tensor) is not Tensor for tensor in tensors):  # such as logits that are split over ranks
        return _probe_shapes(compute, real, scalable, fixed) or fallback

    def run(*spans: tuple[int, int, float]) -> ProbeRun | None:
        """Runs the loss on the concatenation of the spans, each a start, a stop and a scale. None if that fails."""

        def take(leaf: Any, scales: bool) -> Any:
            if _has_samples(leaf):
                each = len(leaf) // samples
                pieces = [(leaf[start * each : stop * each], scale) for start, stop, scale in spans]
                return torch.cat([x * scale if scales and x.is_floating_point() else x for x, scale in pieces])
            is_column = isinstance(leaf, list | tuple) and len(leaf) == samples
            return [text for start, stop, _ in spans for text in leaf[start:stop]] if is_column else leaf

        parts = map_leaves(lambda leaf: take(leaf, True), scalable), map_leaves(lambda leaf: take(leaf, False), fixed)
        try:
            found = compute(*parts, sum(stop - start for start, stop, _ in spans))
        except Exception:  # the script's code never promised to accept these samples
            return None
        return found if math.isfinite(found.loss) else None

    states = generator_states(device), random.getstate()
    first, again = run((0, used, 1)), run((0, used, 1))
    is_random = states != (generator_states(device), random.getstate())
    second, both = run((0, used, 0.5)), run((0, used, 1), (0, used, 0.5))
    if not (first and again and second and both):
        return fallback
    traced = Interpretation(lengths=_lengths(first, both))
    problem = first_problem(real.trace.addends(real.loss))
    if is_random or not math.isclose(first.loss, again.loss, rel_tol=1e-6):
        return fallback if fallback.overall or problem else traced
    experiments = [(first, second, both)]
    is_opaque = any(addend.kind is Kind.UNKNOWN and not addend.problem for addend in real.trace.addends(real.loss))
    middle = used // 2 if is_opaque else used // 4 * 2
    left = run((0, middle, 1)) if middle else None
    right = run((middle, used, 1)) if left else None
    if left and right:
        experiments.append((left, right, first))
    for interpretation in _candidates(traced, problem, first, both):
        if all(_fits(interpretation, parts, whole) for *parts, whole in experiments):
            return interpretation
    return Interpretation(refusal=problem or _COUPLED)


def _probe_shapes(compute: Compute, real: ProbeRun, scalable: Any, fixed: Any) -> Interpretation | None:
    """Probes on the meta device, which takes no memory and still tells a length from a constant."""
    addends = real.trace.addends(real.loss)
    if first_problem(addends) or guess(*real).overall or not any(addend.kind is Kind.SUM for addend in addends):
        return None

    def run(times: int) -> ProbeRun:
        def on_meta(leaf: Any) -> Any:
            if not _has_samples(leaf):
                return leaf
            return torch.empty(times * len(leaf), *leaf.shape[1:], dtype=leaf.dtype, device="meta")

        return compute(map_leaves(on_meta, scalable), map_leaves(on_meta, fixed), times * real.samples)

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
