"""Where the rows of a tensor lie in a context group. A row is one token's vector, along the last dimension.

All ranks compute this on the CPU, alike and without communication.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run
from phalanx.parallel.context.collectives import all_gather, all_reduce, all_to_all
from phalanx.runtime.device import upload
from phalanx.runtime.torch_private import DisableTorchFunction


@dataclass(frozen=True, eq=False)
class RowMap:
    places: np.ndarray  # with the tensor's shape but for the last dimension: each row's index among those of all ranks
    counts: tuple[int, ...]  # how many rows each rank stores, whether the tensor has them or not

    @staticmethod
    def of_owners(owners: np.ndarray, ranks: int) -> "RowMap":
        """Returns the map in which each rank stores just its rows of the tensor, in their order."""
        places = np.empty(owners.size, np.int64)
        places[np.argsort(owners, axis=None, kind="stable")] = np.arange(owners.size)
        return RowMap(places.reshape(owners.shape), tuple(np.bincount(owners.ravel(), minlength=ranks).tolist()))

    @cached_property
    def owners(self) -> np.ndarray:
        return np.asarray(np.searchsorted(np.cumsum(self.counts), self.places, side="right"))

    @cached_property
    def is_compact(self) -> bool:
        """Whether it is the map of `of_owners`."""
        return self.matches(RowMap.of_owners(self.owners, len(self.counts)))

    def matches(self, other: "RowMap") -> bool:
        return self is other or (self.counts == other.counts and np.array_equal(self.places, other.places))

    def rows_of(self, rank: int) -> np.ndarray:
        """Returns the indices of a rank's rows in the flattened tensor."""
        return np.flatnonzero(self.owners == rank)

    def stored_at(self, rank: int) -> np.ndarray:
        """Returns where a rank stores the rows of `rows_of`."""
        return self.places.ravel()[self.rows_of(rank)] - sum(self.counts[:rank])


@lru_cache(maxsize=4)
def rows_of_sequences(batch: int, length: int, ranks: int) -> RowMap:
    """Returns the map of a tensor [batch, length, width] that is cut as `Cut` says."""
    owners = np.arange(ranks).repeat([even_run(length, ranks, rank)[1] for rank in range(ranks)])
    return RowMap.of_owners(np.tile(owners, (batch, 1)), ranks)


@dataclass(frozen=True)
class OwnRows:
    """This rank's rows of a tensor, for a computation on each row by itself. Without a group it has them all."""

    values: Tensor  # [rows, width]
    group: Group | None = None
    rows: RowMap | None = None
    label: str = "the loss"

    def own(self, whole: Tensor) -> Tensor:
        """Selects this rank's entries of a tensor that has one for each row of the flattened tensor."""
        if self.group is None or self.rows is None:
            return whole
        indices = self.rows.rows_of(self.group.rank)
        return take(whole, indices[np.argsort(self.rows.stored_at(self.group.rank))])

    def gather(self, results: Tensor) -> Tensor:
        """Inverts `own`. Collective."""
        if self.group is None or self.rows is None:
            return results
        return take(all_gather(results, self.group, self.rows.counts, self.label), self.rows.places.ravel())

    def sum(self, total: Tensor) -> Tensor:
        """Sums over the ranks. Collective."""
        return total if self.group is None else all_reduce(total, self.group, self.label)

    def balanced(self) -> "OwnRows":
        """Gives each rank equally many rows, of a selection that may favour the end of the sequences. Collective."""
        if self.group is None or self.rows is None:
            return self
        size, rank, total = self.group.size, self.group.rank, sum(self.rows.counts)
        counts = tuple(even_run(total, size, each)[1] for each in range(size))
        before, after = np.cumsum((0, *self.rows.counts)), np.cumsum((0, *counts))
        moved = (np.minimum(before[1:, None], after[1:]) - np.maximum(before[:-1, None], after[:-1])).clip(0)
        values = all_to_all(self.values, self.group, moved[rank].tolist(), moved[:, rank].tolist(), self.label)
        return OwnRows(values, self.group, RowMap(self.rows.places, counts), self.label)


def take(tensor: Tensor, indices: np.ndarray) -> Tensor:
    """Selects along dimension 0."""
    return tensor[as_index(indices, tensor.device)]


def as_index(indices: np.ndarray, device: torch.device) -> Tensor:
    """Uploads indices without making the host wait. Each pipeline stage makes its own: there is nothing to replay."""
    with DisableTorchFunction(), torch.inference_mode(False):
        return upload(torch.from_numpy(np.ascontiguousarray(indices)), device)
