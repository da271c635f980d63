"""Gives each data-parallel rank its share of every global batch, and remembers the position for checkpoints."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from phalanx.distributed.consistency import first_different
from phalanx.distributed.layout import even_run
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.batch import without_samples
from phalanx.record import recorder
from phalanx.runtime.signals import shield_worker

Synchronize = Callable[[str, Any], list[Any]]


class _ShareSampler(Sampler[list[int]]):
    """The indices to fetch for each batch. An empty share fetches one sample, to give the empty batch its structure."""

    def __init__(self) -> None:
        self.shares: Callable[[], Iterable[np.ndarray]] = list

    def __iter__(self) -> Iterator[list[int]]:
        return (share.tolist() or [0] for share in self.shares())


@dataclass
class _Epoch:
    rows: int  # given out so far, over all ranks
    trained: int | None  # the same at the last step, if it has fed one
    iterator: Callable[[], object] = lambda: None  # a weak reference, which `break` clears
    sought: bool = False  # whether a checkpoint has moved the loader since
    saved_after_break: bool = False


class Loader:
    """This rank's share of each global batch. The order depends only on the seed and the epoch."""

    def __init__(
        self, dataset: Any, batch_size: int, shuffle: bool, seed: int, mesh: Mesh, options: dict[str, Any]
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise UsageError(
                "engine.loader needs a data set with a length and indices; for a stream, use engine.batches"
            )
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UsageError(f"batch_size should be a positive number of samples, not {batch_size!r}")
        if clashing := {"sampler", "batch_sampler", "in_order"} & options.keys():
            raise UsageError(
                f"engine.loader sets the order, so it takes no {min(clashing)}; replace a DistributedSampler with "
                "shuffle=True, or pass a loader of your own to engine.batches"
            )
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0
        self.shuffle, self._seed, self._mesh = shuffle, _whole_number(seed), mesh
        self.on_batch: Callable[[Loader], object] = lambda _: None
        self.on_short_pass: Callable[[], object] = lambda: None  # ends an epoch that left some rank without samples
        self.around_fetch: Callable[[], AbstractContextManager[None]] = nullcontext
        self._costs: np.ndarray | None = None
        self._drop_last = options.pop("drop_last", False)
        self._sampler = _ShareSampler()
        # Workers are seeded from this, so that ranks draw different augmentations and the script's stream is spared.
        self._generator = torch.Generator()
        options["generator"] = options.get("generator") or self._generator
        options["worker_init_fn"] = partial(shield_worker, options.get("worker_init_fn"))
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **options)
        self._pass: _Epoch | None = None  # the latest, unless it has reached its end
        self._resumed: int | None = None  # the samples that the next epoch skips

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._pass and self._pass.saved_after_break:
            self._mesh.warn(
                "the last checkpoint was saved after a `break`, so a resumed run would finish that epoch, while this "
                "run starts a new one; call loader.end_pass() before such a save"
            )
        rows = len(self.dataset)
        generator = torch.Generator().manual_seed(hash((self._seed, self.epoch)))
        order = torch.randperm(rows, generator=generator).numpy() if self.shuffle else np.arange(rows)
        self._generator.manual_seed(hash((self._seed, self._mesh.share, self.epoch)))
        self.epoch += 1
        self._pass, self._resumed = _Epoch(self._resumed or 0, self._resumed), None
        starts = range(self._pass.rows, rows - self._drop_last * (self.batch_size - 1), self.batch_size)
        batches = [order[start : start + self.batch_size] for start in starts]
        self._sampler.shares = partial(map, self._share, batches)
        with self.around_fetch():
            iterator = self._fetch(self._pass, zip(batches, self._loader, strict=True))
        self._pass.iterator = ref(iterator)
        return iterator

    def end_pass(self) -> None:
        """Ends the epoch after a `break`, so that the next checkpoint resumes with a new epoch, as this run will."""
        self._pass = None

    def balance_by(self, costs: np.ndarray | None) -> None:
        """Evens out the ranks' shares of each batch by a cost for each sample. The global batches stay the same."""
        self._costs = costs

    def note_step(self) -> None:
        if self._pass and self._pass.iterator():
            self._pass.trained = self._pass.rows
        elif self._pass:
            self._pass.trained = None

    def note_save(self) -> None:
        if self._pass:
            self._pass.saved_after_break = not self._pass.iterator() and self._pass.trained is not None

    @property
    def identity(self) -> str:
        """What decides the order of the samples, in words. Checkpoints store it, and it holds for any batch size."""
        return f"{len(self.dataset)} rows, " + (f"shuffled by seed {self._seed}" if self.shuffle else "not shuffled")

    @property
    def position(self) -> tuple[int, int | None]:
        """The epoch and its samples so far; None before it begins. An abandoned epoch counts only what it trained."""
        if not self._pass:
            return self.epoch, self._resumed
        rows = self._pass.rows if self._pass.iterator() else self._pass.trained
        return self.epoch - (rows is not None), rows

    def seek(self, position: tuple[int, int | None]) -> None:
        if self._pass:
            self._pass.sought = True
        (self.epoch, self._resumed), self._pass = position, None

    @property
    def order(self) -> str:
        """What decides the samples of each global batch, in words."""
        return self.identity.replace(",", f" in {len(self)} batches of {self.batch_size},")

    def _fetch(self, this: _Epoch, fetched: Iterator[tuple[np.ndarray, Any]]) -> Iterator[Any]:
        short = False
        while True:
            with self.around_fetch():
                rows, batch = next(fetched, (None, None))
            if rows is None:
                break
            this.rows, short = this.rows + len(rows), len(rows) < self._mesh.data_size
            self.on_batch(self)
            recorder.progress()
            yield batch if len(self._share(rows)) else without_samples(batch, 1)
            if this.sought:  # a checkpoint was loaded inside the loop, which goes on from there
                yield from self
                return
        if self._pass is this:
            self._pass = None
        if short:
            self.on_short_pass()

    def _share(self, batch: np.ndarray) -> np.ndarray:
        parts, part = self._mesh.data_size, self._mesh.share
        if self._costs is not None and len(batch) > parts:
            return batch[_snake_order(self._costs[batch], parts) == part]
        start, length = even_run(len(batch), parts, part)
        return batch[start : start + length]  # an idle rank's starts at the end


def _whole_number(seed: Any) -> int:
    """Requires an integer seed, since the hash of anything else differs from process to process."""
    try:
        return operator.index(seed)
    except TypeError:
        raise UsageError(f"seed should be a whole number that all ranks share, not {seed!r}") from None


def _snake_order(costs: np.ndarray, parts: int) -> np.ndarray:
    """Assigns samples to ranks in snake order of falling cost, and returns each sample's rank."""
    rounds, places = np.divmod(np.argsort(np.argsort(-costs, kind="stable")), parts)
    return np.where((rounds % 2 == 1) & (rounds < len(costs) // parts), parts - 1 - places, places)


class Loaders:
    """An engine's loaders. Ranks compare them, since any that disagreed would repeat some samples and drop others."""

    def __init__(self, mesh: Mesh, synchronize: Synchronize, *, gathers: bool) -> None:
        self._mesh, self._synchronize, self._gathers = mesh, synchronize, gathers
        self._made: WeakValueDictionary[int, Loader] = WeakValueDictionary()
        self._count = 0
        self._drawn: dict[int, Loader] = {}  # those that have given a batch since the last step
        self._feeding: list[Loader] = []  # the last step's, held so that a save after `break` still finds them
        self._unclaimed: list[tuple[str, Any]] = []  # a checkpoint's positions, for loaders that are yet to be made

    def make(self, dataset: Any, batch_size: int, shuffle: bool, seed: int, options: dict[str, Any]) -> Loader:
        loader = Loader(dataset, batch_size, shuffle, seed, self._mesh, options)
        orders = self._synchronize("engine.loader()", loader.order)
        if odd := first_different(orders):
            raise UsageError(
                f"engine.loader needs the same data on every rank, but rank 0 has {orders[0]}, "
                f"and rank {odd} has {orders[odd]}; for each rank's own data, use engine.batches"
            )
        if self._gathers:  # a rank that skipped a forward pass must serve it before the script's own collectives
            loader.on_short_pass = lambda: self._synchronize("the end of a loader's pass", None)
        loader.on_batch = partial(self._drawn.__setitem__, self._count)
        loader.around_fetch = partial(recorder.loading, self._mesh.host.timeout)
        self._claim(loader)
        self._made[self._count] = loader
        self._count += 1
        return loader

    def note_step(self) -> dict[str, int]:
        """Returns the epochs of the shuffled loaders that have given a batch since the last step."""
        for identity, (epoch, rows) in self._unclaimed:
            if rows or (epoch and not identity.endswith("not shuffled")):
                self._mesh.warn(
                    f"the checkpoint was in epoch {epoch + 1} of a loader of {identity}; this run has no such "
                    "loader, so it does not go on from that position"
                )
        for loader in self._made.values():
            loader.note_step()
        epochs = {str(number): loader.epoch for number, loader in self._drawn.items() if loader.shuffle}
        self._feeding, self._unclaimed = list(self._drawn.values()), []
        self._drawn.clear()
        return epochs

    def state(self) -> list[tuple[str, Any]]:
        for loader in self._made.values():
            loader.note_save()
        return [(loader.identity, loader.position) for loader in self._live()] + self._unclaimed

    def restore(self, state: Sequence[tuple[str, Any]]) -> None:
        """Restores the positions. Loaders of one identity take theirs in the order in which they were made."""
        self._unclaimed, self._feeding = list(state), []
        for loader in self._live():
            self._claim(loader)

    def _live(self) -> list[Loader]:
        """The script's loaders, and those that it has dropped in the middle of feeding the last step."""
        self._feeding = [loader for loader in self._feeding if loader.position[1]]
        self._drawn.clear()
        return list(self._made.values())

    def _claim(self, loader: Loader) -> None:
        if found := next((entry for entry in self._unclaimed if entry[0] == loader.identity), None):
            self._unclaimed.remove(found)
            loader.seek(found[1])


def require_same_epochs(by_rank: Sequence[Mapping[str, int]]) -> None:
    for rank, epochs in enumerate(by_rank):
        for number in epochs.keys() & by_rank[0].keys():
            if epochs[number] != by_rank[0][number]:
                raise UsageError(
                    f"rank 0 has begun {by_rank[0][number]} passes of a shuffled loader, and rank {rank} "
                    f"{epochs[number]}, so they draw different batches; look at a loader on every rank or on none"
                )
