"""Where each parameter lies in a bucket's two flat forms.

In the *shard* form each parameter has one piece: this rank's box, then padding. In the *full* form it has
the pieces of all ranks in a row. Cut along its first dimension, that row already is the whole parameter, so
a gather needs no further copy. Cut along another, it is reordered in place. Padding is never read.
"""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from phalanx.layout import Placement

ALIGNMENT = 16  # elements; matrix kernels are slow on weights that start elsewhere


class Packing:
    def __init__(self, placements: Sequence[Placement], part: int) -> None:
        self.placements = placements
        self._part = part
        self._parts = placements[0].parts
        self._offsets: list[int] = []
        self._lengths: list[int] = []
        pieces: list[int] = []
        self.shard_numel = 0
        for placement in placements:
            before, _, after = placement.grid
            length = max(before * placement.chunk * after, 1)
            filler = -length % ALIGNMENT
            self._offsets.append(self.shard_numel)
            self._lengths.append(length)
            pieces += [length, filler] if filler else [length]
            self.shard_numel += length + filler
        self.pieces = tuple(pieces)
        self.full_numel = self.shard_numel * self._parts
        self._reordered = [i for i, p in enumerate(placements) if p.grid[0] > 1 and p.chunk < p.grid[1]]

    def box(self, shard: Tensor, index: int) -> Tensor:
        return _view(shard, self._offsets[index], self.placements[index].local_shape(self._part))

    def whole(self, full: Tensor, index: int) -> Tensor:
        return _view(full, self._offsets[index] * self._parts, self.placements[index].shape)

    def to_wholes(self, full: Tensor) -> None:
        """After a gather: makes `whole` valid."""
        for index in self._reordered:
            pieces = self._row(full, index).clone()
            for in_whole, in_pieces in self._pairs(self.whole(full, index), pieces, index):
                in_whole.copy_(in_pieces)

    def to_pieces(self, full: Tensor) -> None:
        """Before a reduce-scatter: the inverse of `to_wholes`."""
        for index in self._reordered:
            whole = self.whole(full, index).clone()
            for in_whole, in_pieces in self._pairs(whole, self._row(full, index), index):
                in_pieces.copy_(in_whole)

    def _row(self, full: Tensor, index: int) -> Tensor:
        return _view(full, self._offsets[index] * self._parts, (self._parts, self._lengths[index]))

    def _pairs(self, whole: Tensor, pieces: Tensor, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the two orders: all the whole chunks, then the short one."""
        placement = self.placements[index]
        (before, length, after), chunk = placement.grid, placement.chunk
        count, rest = divmod(length, chunk)
        whole = whole.view(before, length, after)
        chunks = whole[:, : count * chunk].unflatten(1, (count, chunk)).transpose(0, 1)
        yield chunks, pieces[:count, : before * chunk * after].view(count, before, chunk, after)
        if rest:
            yield whole[:, count * chunk :], pieces[count, : before * rest * after].view(before, rest, after)


def _view(flat: Tensor, offset: int, shape: Sequence[int]) -> Tensor:
    return flat[offset : offset + math.prod(shape)].view(shape)
