"""Keeps the data ranks' loops in step. A rank without data gets a batch of zero rows, and runs the same loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from phalanx.batch import count_rows, map_leaves, take_rows
from phalanx.errors import UsageError
from phalanx.mesh import Mesh, first_odd

Meet = Callable[[str, Any], list[Any]]


class _Shares(Sampler[list[int]]):
    """The rows to fetch for each batch. An empty share fetches one row, to give the empty batch its structure."""

    def __init__(self) -> None:
        self.shares: list[np.ndarray] = []

    def __iter__(self) -> Iterator[list[int]]:
        return (share.tolist() or [0] for share in self.shares)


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
            raise UsageError(f"batch_size should be a positive number of rows, not {batch_size!r}")
        if clashing := {"sampler", "batch_sampler", "in_order"} & options.keys():
            raise UsageError(f"engine.loader sets the order, so it takes no {min(clashing)}; use engine.batches")
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0
        self._shuffle, self._seed, self._mesh = shuffle, seed, mesh
        self.drawn = False  # whether it has given a batch since the last step
        self.on_short_pass: Callable[[], object] = lambda: None  # ends a pass that left some rank without rows
        self._drop_last = options.pop("drop_last", False)
        self._sampler = _Shares()
        # Workers are seeded from this, so that ranks draw different augmentations and the script's stream is spared.
        self._generator = options.pop("generator", None) or torch.Generator().manual_seed(hash((seed, mesh.rank)))
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, generator=self._generator, **options)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        rows = len(self.dataset)
        generator = torch.Generator().manual_seed(hash((self._seed, self.epoch)))
        order = torch.randperm(rows, generator=generator).numpy() if self._shuffle else np.arange(rows)
        self.epoch += 1
        batches = (order[index * self.batch_size :][: self.batch_size] for index in range(len(self)))
        self._sampler.shares = shares = [self._share(batch) for batch in batches]
        return self._fetch(zip(shares, self._loader, strict=True))

    @property
    def order(self) -> str:
        """What decides the rows of each global batch, in words."""
        shuffled = f"shuffled by seed {self._seed}" if self._shuffle else "not shuffled"
        return f"{len(self.dataset)} rows in {len(self)} batches of {self.batch_size}, {shuffled}"

    def _fetch(self, fetched: Iterable[tuple[np.ndarray, Any]]) -> Iterator[Any]:
        for share, batch in fetched:
            self.drawn = self._shuffle
            yield batch if len(share) else _without_rows(batch, 1)
        if (len(self.dataset) % self.batch_size or self.batch_size) < self._mesh.data_size:
            self.on_short_pass()

    def _share(self, batch: np.ndarray) -> np.ndarray:
        each, rest = divmod(len(batch), self._mesh.data_size)
        start, end = (rank * each + min(rank, rest) for rank in (self._mesh.rank, self._mesh.rank + 1))
        return batch[start:end]  # an idle rank's starts at the end


class Loaders:
    """An engine's loaders. Ranks that disagree on one would repeat some rows and drop others, so they compare."""

    def __init__(self, mesh: Mesh, meet: Meet, *, gathers: bool) -> None:
        self._mesh, self._meet, self._gathers = mesh, meet, gathers
        self._made: WeakValueDictionary[int, Loader] = WeakValueDictionary()
        self._count = 0

    def make(self, dataset: Any, batch_size: int, shuffle: bool, seed: int, options: dict[str, Any]) -> Loader:
        loader = Loader(dataset, batch_size, shuffle, seed, self._mesh, options)
        orders = self._meet("engine.loader()", loader.order)
        if odd := first_odd(orders):
            raise UsageError(
                f"engine.loader needs the same data on every rank, but rank 0 has {orders[0]}, "
                f"and rank {odd} has {orders[odd]}; for each rank's own data, use engine.batches"
            )
        if self._gathers:  # a rank that skipped a forward pass must serve it before the script's own collectives
            loader.on_short_pass = lambda: self._meet("the end of a loader's pass", None)
        self._made[self._count] = loader
        self._count += 1
        return loader

    def epochs(self) -> dict[str, int]:
        """Of the shuffled loaders that have given a batch since the last call."""
        epochs = {str(number): loader.epoch for number, loader in self._made.items() if loader.drawn}
        for loader in self._made.values():
            loader.drawn = False
        return epochs


def require_same_epochs(by_rank: Sequence[Mapping[str, int]]) -> None:
    for rank, epochs in enumerate(by_rank):
        for number in epochs.keys() & by_rank[0].keys():
            if epochs[number] != by_rank[0][number]:
                raise UsageError(
                    f"rank 0 has begun {by_rank[0][number]} passes of a shuffled loader, and rank {rank} "
                    f"{epochs[number]}, so they cut different batches; look at a loader on every rank or on none"
                )


def in_step(batches: Iterable[Any], meet: Meet, *, idle: bool) -> Iterator[Any]:
    """Yields this rank's batches, then empty ones for as long as any rank has more."""
    iterator, end = iter(() if idle else batches), object()
    outline = last = None
    while True:
        batch = next(iterator, end)
        if batch is not end:
            outline, last = outline or _outline(batch), batch
        reports = meet("engine.batches()", [batch is not end, outline is not None])
        if not any(has_batch for has_batch, _ in reports):
            return
        if not all(has_outline for _, has_outline in reports):  # a rank with no data at all borrows the structure
            outlines = meet("engine.batches()", outline)
            outline = outline or next(filter(None, outlines))
        if batch is not end:
            yield batch
        else:
            yield _empty_batch(outline) if last is None else _without_rows(last, count_rows(last))


def _without_rows(batch: Any, rows: int) -> Any:
    def check(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) and any(isinstance(v, Tensor) for v in getattr(leaf, "__dict__", {}).values()):
            raise UsageError(
                f"this rank needs a batch of no rows, and a {type(leaf).__name__} cannot be emptied; "
                "collate into tensors, tuples, mappings or dataclasses"
            )
        return leaf

    return take_rows(map_leaves(check, batch), slice(0), rows)


def _outline(batch: Any) -> list[Any]:
    """A batch's structure, as JSON."""
    if isinstance(batch, Tensor):
        return ["tensor", [str(batch.dtype).removeprefix("torch."), [0, *batch.shape[1:]] if batch.dim() else []]]
    if isinstance(batch, Mapping):
        return ["dict", [[key, _outline(value)] for key, value in batch.items()]]
    if isinstance(batch, list | tuple):
        kind = "list" if isinstance(batch, list) else "tuple"
        return [kind, [_outline(item) for item in batch if not isinstance(item, str) or not isinstance(batch[0], str)]]
    return ["value", batch if isinstance(batch, int | float | str) else None]


def _empty_batch(outline: Any) -> Any:
    kind, content = outline
    if kind == "tensor":
        return torch.zeros(content[1], dtype=getattr(torch, content[0]))
    if kind == "dict":
        return {key: _empty_batch(value) for key, value in content}
    if kind == "value":
        return content
    return (list if kind == "list" else tuple)(map(_empty_batch, content))
