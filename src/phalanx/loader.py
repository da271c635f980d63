"""Keeps the data ranks' loops in step. A rank without data gets a batch of zero rows, and runs the same loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from phalanx.batch import take_rows
from phalanx.errors import UsageError
from phalanx.mesh import Mesh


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
        fetched = zip(shares, self._loader, strict=True)
        return (batch if len(share) else take_rows(batch, slice(0), rows=1) for share, batch in fetched)

    def _share(self, batch: np.ndarray) -> np.ndarray:
        each, rest = divmod(len(batch), self._mesh.data_size)
        start, end = (rank * each + min(rank, rest) for rank in (self._mesh.rank, self._mesh.rank + 1))
        return batch[start:end]  # an idle rank's starts at the end


def in_step(batches: Iterable[Any], meet: Callable[[str, Any], list[Any]], *, idle: bool) -> Iterator[Any]:
    """Yields this rank's batches, then empty ones for as long as any rank has more."""
    iterator, end = iter(() if idle else batches), object()
    outline = None
    while True:
        batch = next(iterator, end)
        outline = outline if batch is end else _outline(batch)
        reports = meet("engine.batches()", [batch is not end, outline is not None])
        if not any(has_batch for has_batch, _ in reports):
            return
        if not all(has_outline for _, has_outline in reports):  # a rank with no data at all borrows the structure
            outlines = meet("engine.batches()", outline)
            outline = outline or next(filter(None, outlines))
        yield _empty_batch(outline) if batch is end else batch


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
