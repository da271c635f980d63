"""Deals the batches of a script's `DataLoader` out to the data-parallel ranks, with no sample repeated or dropped.

Rank 0 draws the order, or reads the stream, so the global batches are those that one process would have had.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from phalanx.checkpoint import rng_state
from phalanx.distributed.layout import even_run
from phalanx.errors import UsageError
from phalanx.integrations.padding import padded_like, wider_shares, widths_of
from phalanx.integrations.ranks import DataLayout, LoopRanks
from phalanx.record import recorder
from phalanx.runtime.device import HOST
from phalanx.runtime.signals import shield_worker

_OPTIONS = "num_workers pin_memory timeout multiprocessing_context generator prefetch_factor persistent_workers"


@dataclass(frozen=True)
class Share:
    """How a global batch is divided."""

    sizes: Sequence[int]  # the samples of each data-parallel rank
    rank: int

    @property
    def own(self) -> int:
        return self.sizes[self.rank]

    @property
    def total(self) -> int:
        return sum(self.sizes)


_Indices = Sequence[Any] | np.ndarray
_Drawn = tuple[Share, _Indices]  # with the samples of its global batch


class SharedLoader:
    """Yields this rank's `Share` of each global batch, with its samples. Every rank must loop over it.

    A rank without samples gets another batch in their place, which it must not train on or count.
    """

    def __init__(
        self, source: DataLoader[Any], ranks: LoopRanks, layout: DataLayout, *, batches: int, pads_alike: bool = False
    ) -> None:
        """A global batch is as large as `batches` of the source's. With `pads_alike`, its shares have its padding."""
        self.source, self._ranks, self._layout, self._batches = source, ranks, layout, batches
        self.epoch = 0
        self.order_state: dict[str, Any] | None = None  # lets a resumed run draw the current epoch's order again
        self._is_stream = isinstance(source.dataset, IterableDataset)
        self._batch_sampler = _global_batch_sampler(source, batches)
        self._pads_alike = pads_alike and layout.size > 1 and not self._groups_batches
        self._shares = _ShareSampler()
        options = {name: getattr(source, name) for name in _OPTIONS.split()}
        options["worker_init_fn"] = partial(shield_worker, source.worker_init_fn)
        if self._is_stream:
            collate = partial(_collate_shares, source.collate_fn, layout.size, self._pads_alike)
            size = (source.batch_size or 1) * batches
            self._loader = DataLoader(source.dataset, size, collate_fn=collate, drop_last=source.drop_last, **options)
        else:
            self._loader = DataLoader(
                source.dataset, batch_sampler=self._shares, collate_fn=source.collate_fn, **options
            )

    def __len__(self) -> int:
        if self._is_stream:
            return len(self._loader)
        if self._groups_batches:
            return -(-len(self._batch_sampler) // self._batches)
        return len(self._batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for each in (self._batch_sampler, getattr(self._batch_sampler, "sampler", None), self.source.dataset):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)  # type: ignore[union-attr]

    def shares(self, skipped: int = 0) -> Iterator[tuple[Share, Any]]:
        """Runs an epoch, without its first `skipped` global batches."""
        self.set_epoch(self.epoch)
        fetched = self._from_stream(skipped) if self._is_stream else self._from_indices(skipped)
        while True:
            with recorder.loading(self._ranks.group.timeout):
                found = next(fetched, None)
            if found is None:
                break
            yield found
        self.epoch += 1

    @property
    def _groups_batches(self) -> bool:
        """Whether the script's own batch sampler makes the batches, of which each rank then takes whole ones."""
        return self._batch_sampler is self.source.batch_sampler

    def _from_stream(self, skipped: int) -> Iterator[tuple[Share, Any]]:
        stream = islice(self._loader, skipped, None) if self._ranks.is_main else iter(())
        while parts := self._ranks.broadcast(next(stream, None), "the loader's next batch"):
            share = Share([size for size, _ in parts], self._layout.rank)
            yield share, parts[share.rank if share.own else 0][1]

    def _from_indices(self, skipped: int) -> Iterator[tuple[Share, Any]]:
        drawn: deque[_Drawn] = deque()  # the workers fetch ahead
        self._shares.indices = partial(self._own_indices, skipped, drawn)
        batch = None
        for fetched in self._loader:
            while batch is not None and not drawn[0][0].own:
                yield self._padded(*drawn.popleft(), batch)
            batch = fetched
            yield self._padded(*drawn.popleft(), batch)
        yield from (self._padded(*each, batch) for each in drawn)

    def _padded(self, share: Share, indices: _Indices, batch: Any) -> tuple[Share, Any]:
        """Pads a share as its global batch, which has these `indices`. Collective."""
        if not self._pads_alike:
            return share, batch
        by_rank = self._ranks.sync.synchronize("the loader's next batch", widths_of(batch) if share.own else None)
        wider = wider_shares([by_rank[leader] for leader in self._layout.leaders], share.rank) if share.own else []
        if not wider:
            return share, batch
        starts = [0, *accumulate(share.sizes)]
        chosen = [index for n in (share.rank, *wider) for index in _as_list(indices[starts[n] : starts[n + 1]])]
        source = self.source
        again = DataLoader(source.dataset, batch_sampler=[chosen], collate_fn=source.collate_fn)
        with _keeping_rng():
            return share, padded_like(batch, next(iter(again)), range(share.own), len(chosen))

    def _own_indices(self, skipped: int, drawn: deque[_Drawn]) -> Iterator[list[Any]]:
        order = self._draw_order() if self._ranks.is_main else None
        indices, sizes = self._ranks.broadcast(order, "the loader's order")
        start, rank = int(sizes[:skipped].sum()), self._layout.rank
        for number, row in enumerate(sizes[skipped:].tolist()):
            share = Share(row, rank)
            drawn.append((share, indices[start : start + share.total]))
            if share.own:
                first = start + sum(row[:rank])
                yield _as_list(indices[first : first + share.own])
            elif number == 0:  # there is no earlier batch to stand in
                yield _as_list(indices[start : start + 1])
            start += share.total

    def _draw_order(self) -> tuple[_Indices, np.ndarray]:
        """Returns an epoch's indices, and the number that each rank takes of each global batch."""
        now = rng_state.capture(HOST)
        is_resumed = self.order_state is not None and self.order_state["epoch"] == self.epoch
        if self.order_state is not None and is_resumed:
            rng_state.restore(HOST, self.order_state["rng"])
        else:
            self.order_state = {"epoch": self.epoch, "rng": now}
        indices: list[Any] = []
        lengths = []
        for batch in self._batch_sampler:
            indices += batch.tolist() if hasattr(batch, "tolist") else batch
            lengths.append(len(batch))
        if is_resumed:
            rng_state.restore(HOST, now)
        parts = self._layout.size
        if self._groups_batches:
            groups = (lengths[start : start + self._batches] for start in range(0, len(lengths), self._batches))
            sizes = [[sum(run) for run in _even_runs(group, parts)] for group in groups]
        else:
            sizes = [[even_run(length, parts, part)[1] for part in range(parts)] for length in lengths]
        are_numbers = all(isinstance(index, int | np.integer) for index in indices)
        return np.array(indices, np.int64) if are_numbers else indices, np.array(sizes, np.int64).reshape(-1, parts)


class _ShareSampler:
    def __init__(self) -> None:
        self.indices: Callable[[], Iterable[list[Any]]] = list

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.indices())


def _global_batch_sampler(source: DataLoader[Any], batches: int) -> Any:
    plain = source.batch_sampler
    if plain is None:
        raise UsageError(
            "a DataLoader with batch_size=None cannot be divided among the ranks; give it a batch_size or a "
            "batch_sampler"
        )
    if type(plain) is not BatchSampler:
        return plain
    sampler = plain.sampler
    if isinstance(sampler, DistributedSampler):  # it would repeat samples to fill the last batch
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return BatchSampler(sampler, plain.batch_size * batches, plain.drop_last)


def _even_runs(items: list[Any], parts: int) -> list[list[Any]]:
    return [items[start : start + length] for start, length in (even_run(len(items), parts, n) for n in range(parts))]


@contextmanager
def _keeping_rng() -> Iterator[None]:
    state = rng_state.capture(HOST)
    yield
    rng_state.restore(HOST, state)


def _collate_shares(
    collate: Callable[[list[Any]], Any], parts: int, pads_alike: bool, samples: list[Any]
) -> list[tuple[int, Any]]:
    runs = _even_runs(samples, parts)
    originals = [copy.copy(sample) for sample in samples] if pads_alike else []  # a collator may pop their keys
    batches = [(len(run), collate(run) if run else None) for run in runs]
    widths = [widths_of(batch) for size, batch in batches if size]
    if pads_alike and any(each != widths[0] for each in widths):
        whole, ends = collate(originals), accumulate(map(len, runs))
        batches = [
            (size, padded_like(batch, whole, range(end - size, end), len(samples)))
            for (size, batch), end in zip(batches, ends, strict=True)
        ]
    return [(size, dict(batch) if isinstance(batch, Mapping) else batch) for size, batch in batches]


def _as_list(indices: _Indices) -> list[Any]:
    return indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
