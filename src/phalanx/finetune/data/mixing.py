"""Mixes several sources into one epoch. The order depends only on the data, the weights and the seed."""

import math
import random
from collections.abc import Callable

import numpy as np

from phalanx.errors import DataError, counted, escaped
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import CorpusSummary, SampleIndex, held_out, summarize
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.sources import Source
from phalanx.finetune.data.store import TokenStore
from phalanx.record import recorder

MOST_PASSES = 1000  # over one source in an epoch
_MANY_PASSES = 4  # beyond which repeated text teaches little more


def write_mix(
    store: TokenStore,
    sources: list[Source],
    data: DataConfig,
    build_reader: Callable[[DataConfig], ExampleReader],
    seed: int,
) -> CorpusSummary:
    """Tokenizes each source once. A sample that is repeated appears in the index again, not in the store."""
    read = [SampleIndex(store, source.splits, build_reader(source.data)) for source in sources]
    mixed = [samples for samples, source in zip(read, sources, strict=True) if not source.is_validation]
    with recorder.busy():
        held = _held_out(data, mixed, seed) + [np.ones(len(samples), bool) for samples in read[len(mixed) :]]
        kept = [np.flatnonzero(~mask) for mask in held[: len(mixed)]]
        sizes = [int(samples.tokens[numbers].sum()) for samples, numbers in zip(mixed, kept, strict=True)]
        passes = _passes(data, sources[: len(mixed)], sizes)
        orders = [
            _order(numbers, samples.tokens, times, random.Random(f"{seed} {number}") if data.shuffle else None)
            for number, (samples, numbers, times) in enumerate(zip(mixed, kept, passes, strict=True))
        ]
        train = _interleaved(mixed, orders)
        validation = [samples.entries(np.flatnonzero(mask)) for samples, mask in zip(read, held, strict=True)]
    remarks = [
        remark
        for samples, mask in zip(read, held, strict=True)
        for remark in samples.reader.remarks(f"{mask.sum():,} for validation")
    ]
    remarks += _describe(mixed, orders, sizes)
    return summarize(store, data, read, (train, np.concatenate(validation)), remarks)


def _held_out(data: DataConfig, mixed: list[SampleIndex], seed: int) -> list[np.ndarray]:
    """Returns each source's mask of validation samples. They are chosen before any sample is repeated."""
    if data.validation_file:
        return [np.zeros(len(samples), bool) for samples in mixed]
    if not isinstance(data.validation, int):
        return [held_out(samples.reader.data, samples.totals, seed) for samples in mixed]
    # A count is shared by the sources' sizes, and leaves each of them a sample.
    spare = np.cumsum([0, *(len(samples) - 1 for samples in mixed)]).tolist()
    if data.validation > spare[-1]:
        raise DataError(f"data.validation {data.validation} leaves one of data.sources no sample to train on")
    counts = np.diff([data.validation * upto // max(spare[-1], 1) for upto in spare]).tolist()
    return [
        held_out(data.model_copy(update={"validation": count}), samples.totals, seed)
        for samples, count in zip(mixed, counts, strict=True)
    ]


def _passes(data: DataConfig, sources: list[Source], sizes: list[int]) -> list[float]:
    """Returns how often an epoch goes through each source, so that each has its share of the tokens."""
    if sources[0].share is None:
        return [1.0] * len(sources)
    rates = [(source.share or 0) / size for source, size in zip(sources, sizes, strict=True)]
    once = min(rates) if data.stopping_strategy == "all_exhausted" else max(rates)
    if max(rates) > MOST_PASSES * once:
        name = sources[rates.index(max(rates))].data.name
        raise DataError(
            f"{name}: to get through all of data.sources at these weights, an epoch would repeat it over "
            f"{MOST_PASSES:,} times; lower its weight, or set data.stopping_strategy=first_exhausted"
        )
    return [rate / once for rate in rates]


def _order(samples: np.ndarray, tokens: np.ndarray, passes: float, rng: random.Random | None) -> np.ndarray:
    """Returns whole passes over the samples, each shuffled anew, and then the part of one that comes nearest."""
    orders = []
    for _ in range(math.ceil(passes)):
        orders.append(order := samples.copy())
        if rng:
            rng.shuffle(order.data)  # type: ignore[arg-type]
    order = np.concatenate(orders or [samples])
    middles = tokens[order].cumsum() - tokens[order] / 2
    return order[: max(int(np.searchsorted(middles, passes * tokens[samples].sum())), 1)]


def _interleaved(mixed: list[SampleIndex], orders: list[np.ndarray]) -> np.ndarray:
    """Returns the index of all pieces, with each source's spread evenly, so that any stretch has the mix's shares."""
    entries = [samples.entries(order) for samples, order in zip(mixed, orders, strict=True)]
    places = []
    for own in entries:
        ends = own["length"].cumsum(dtype=np.int64)
        places.append((ends - own["length"] / 2) / ends[-1])
    return np.concatenate(entries)[np.argsort(np.concatenate(places), kind="stable")]


def _describe(mixed: list[SampleIndex], orders: list[np.ndarray], sizes: list[int]) -> list[str]:
    tokens = [int(samples.tokens[order].sum()) for samples, order in zip(mixed, orders, strict=True)]
    lines = [f"an epoch of the mix has {counted(sum(tokens), 'token')}"]
    for samples, count, size in zip(mixed, tokens, sizes, strict=True):
        name, passes = samples.reader.data.name, count / size
        lines.append(f"  {count / sum(tokens):.1%} from {name}, which has {size:,} ({passes:.2f} passes)")
    lines += [
        f"warning: an epoch repeats {samples.reader.data.name} {count / size:.3g} times, which may overfit it; lower "
        "its weight, or set data.stopping_strategy=first_exhausted"
        for samples, count, size in zip(mixed, tokens, sizes, strict=True)
        if count > _MANY_PASSES * size
    ]
    return list(map(escaped, lines))
