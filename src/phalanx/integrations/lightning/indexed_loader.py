"""Splits a `DataLoader` over a data set with indices: every rank knows an epoch's order, and fetches only its share.

The order comes from the script's own sampler. It draws from a copy of torch's generator that only the loaders move, so
a resumed run gets the same epochs, whatever else has drawn numbers on however many ranks.
"""

import copy
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from phalanx.distributed.consistency import first_different
from phalanx.distributed.layout import even_run
from phalanx.errors import UsageError
from phalanx.integrations.lightning.loaders import LoaderContext, Position, RankBatch, SplitLoader
from phalanx.runtime.signals import shield_worker


def has_indices(loader: Any, *, may_split: bool) -> bool:
    """Whether the loader's order can be listed and split. Without `may_split`, only a DistributedSampler can."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    order = _order_of(loader)
    sampler = getattr(order, "sampler", order)
    if isinstance(sampler, DistributedSampler):
        return type(sampler) is DistributedSampler and type(order) is BatchSampler
    try:
        return may_split and len(order) >= 0
    except (TypeError, NotImplementedError):  # an endless sampler
        return False


def _order_of(loader: DataLoader[Any]) -> Any:
    """Returns the script's batch sampler, or its sampler if the data set holds whole batches."""
    order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return order._batch_sampler if isinstance(order, _IndexBatchSamplerWrapper) else order


class _Listed:
    """A sampler that yields what it was last given."""

    def __init__(self) -> None:
        self.items: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class IndexedLoader(SplitLoader):
    def __init__(self, loader: DataLoader[Any], context: LoaderContext, idle_draws: Callable[[], int]) -> None:
        """`idle_draws` counts what other loaders would draw between two epochs in one process."""
        super().__init__(loader, context)
        self._order, self._idle_draws = _order_of(loader), idle_draws
        self._has_batches, self._is_plain = loader.batch_sampler is not None, type(self._order) is BatchSampler
        self._sampler = getattr(self._order, "sampler", self._order)
        if type(self._sampler) is DistributedSampler:  # the same global batches, without its padding
            self._sampler = DistributedSampler(loader.dataset, 1, 0, self._sampler.shuffle, self._sampler.seed)
        found = (loader.generator, getattr(self._sampler, "generator", None))
        self._generators = [each for each in dict.fromkeys(found) if isinstance(each, torch.Generator)]
        self._passes = 0
        self._stream: Tensor | None = None  # the state of our copy of torch's generator
        self._listed, self._worker_seeds = _Listed(), torch.Generator()
        self._fetcher = copy.copy(loader)  # of the script's own class
        own = {"generator": self._worker_seeds, "worker_init_fn": partial(shield_worker, loader.worker_init_fn)}
        vars(self._fetcher).update(own, in_order=True, _iterator=None)
        vars(self._fetcher)["batch_sampler" if self._has_batches else "sampler"] = self._listed
        self._tells_indices = isinstance(loader.batch_sampler, _IndexBatchSamplerWrapper)
        if self._tells_indices:  # a prediction writer reads them here
            self.batch_sampler = _IndexBatchSamplerWrapper(self._listed)
        sizes = self._ranks.exchange("a loader's length", len(self._sampler if self._is_plain else self._order))
        if odd := first_different(sizes):
            raise UsageError(
                f"a loader has a length of {sizes[0]} on rank 0 and of {sizes[odd]} on rank {odd}; give every rank all "
                "the data, or set Trainer(use_distributed_sampler=False) if each has its own"
            )

    def __len__(self) -> int:
        return self._batches_from(0)

    def follow(self, earlier: SplitLoader) -> None:
        super().follow(earlier)
        if isinstance(earlier, IndexedLoader):
            self._passes, self._stream = earlier._passes, earlier._stream

    def batches_done(self, position: Position) -> int | None:
        return len(self) - self._batches_from(position["samples"]) if self._is_plain and "order" in position else None

    def _batches_from(self, start: int) -> int:
        if not self._is_plain:
            return -(-len(self._order) // self._ranks.data_size)
        whole, rest = divmod(max(len(self._sampler) - start, 0), self._order.batch_size * self._ranks.data_size)
        return whole + bool(rest and not self._order.drop_last)

    def _shares(self, start: Position, within_epoch: bool) -> Iterator[tuple[RankBatch, Position]]:
        if "order" in start:
            self._passes, self._stream = start["pass"], start["stream"]
            for generator, state in zip(self._generators, start["generators"], strict=False):
                generator.set_state(state)
            if not within_epoch:
                self._draw_pass()
        items, position = self._draw_pass()
        skipped = start.get("samples", 0) if within_epoch else 0
        if skipped and position["order"] != start.get("order"):
            self._ranks.loop.warn(
                "the data or its order has changed since the checkpoint, so this epoch may repeat or miss samples"
            )
        shares = list(self._split_samples(items, skipped) if self._is_plain else self._split_batches(items, skipped))
        self._listed.items = [indices for indices, _, _ in shares]
        if self._tells_indices:
            self.batch_sampler.seen_batch_indices = [indices if samples else [] for indices, samples, _ in shares]
        for (_, samples, end), batch in zip(shares, self._fetcher, strict=True):
            yield RankBatch(batch, samples), {**position, "samples": end}

    def _split_samples(self, order: list[Any], skipped: int) -> Iterator[tuple[Any, int, int]]:
        """Yields this rank's indices of each global batch, their number, and the samples of the epoch so far."""
        size = self._order.batch_size * self._ranks.data_size
        for begin in range(skipped, skipped + self._batches_from(skipped) * size, size):
            batch = order[begin : begin + size]
            first, samples = even_run(len(batch), self._ranks.data_size, self._ranks.data_rank)
            yield batch[first : first + samples] or batch[:1], samples, begin + len(batch)

    def _split_batches(self, batches: list[Any], skipped: int) -> Iterator[tuple[Any, int, int]]:
        """The same for a batch sampler of the script's own, whose batches stay whole."""
        sizes = [len(batch) if self._has_batches else 1 for batch in batches]
        ends, rank, ranks = list(accumulate(sizes)), self._ranks.data_rank, self._ranks.data_size
        for begin in range(sum(end <= skipped for end in ends), len(batches), ranks):
            stop = min(begin + ranks, len(batches))
            own = (batches[begin + rank], sizes[begin + rank]) if begin + rank < stop else (batches[begin], 0)
            yield *own, ends[stop - 1]

    def _draw_pass(self) -> tuple[list[Any], Position]:
        """Lists the next pass's samples or batches in rank 0's order, with what is needed to list them again."""
        self._stream = torch.get_rng_state() if self._stream is None else self._stream
        states = [generator.get_state() for generator in self._generators]
        position = {"pass": self._passes, "stream": self._stream, "generators": states}
        for sampler in {id(each): each for each in (self._sampler, self._order)}.values():
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(self._passes)
        with self._own_randomness():
            for _ in range(self._idle_draws() if self._passes else 0):
                _draw_seed(None)
            seed = _draw_seed(self.loader.generator)  # type: ignore[attr-defined]
            random.seed(seed)
            np.random.seed(seed % 2**32)
            items = list(self._sampler) if self._is_plain else list(islice(self._order, len(self._order)))
        checksums = self._ranks.exchange("the order of an epoch", self._checksum(items))
        if first_different(checksums):
            items = self._ranks.loop.broadcast(items, "the order of an epoch")
        seed = self._ranks.exchange("the seed of an epoch", seed)[0]
        self._worker_seeds.manual_seed(hash((seed, self._ranks.data_rank)))
        self._passes += 1
        return items, {**position, "order": checksums[0]}

    def _checksum(self, items: list[Any]) -> int:
        indices, checksum = chain.from_iterable(items) if self._has_batches and not self._is_plain else iter(items), 0
        while run := list(islice(indices, 1 << 16)):
            checksum = zlib.crc32(repr(run).encode(), checksum)
        return checksum

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        assert self._stream is not None
        of_torch, of_python, of_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
        torch.set_rng_state(self._stream)
        try:
            yield
            self._stream = torch.get_rng_state()
        finally:
            torch.set_rng_state(of_torch)
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def _draw_seed(generator: torch.Generator | None) -> int:
    """Draws the number that a `DataLoader` draws as it begins a pass."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
