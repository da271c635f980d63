"""Where each parameter lies in a bucket's two flat forms.

In the *shard* form each parameter has one piece: this rank's shard, then padding. In the *full* form it has the pieces
of all ranks, end to end. For a parameter that is sharded along its first dimension, that already is the whole
parameter, so an all-gather needs no further copy. Any other is reordered in place. Padding is never read.
"""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from phalanx.distributed.layout import Placement
from phalanx.runtime.storage import FlatBuffer

ALIGNMENT = 16  # elements; matrix kernels are slow on weights that start elsewhere


class BucketLayout:
    def __init__(self, placements: Sequence[Placement], part: int) -> None:
        self.placements = placements
        parts = placements[0].parts
        self._wholes, self._rows = [], []
        self.spans: list[tuple[int, int]] = []  # each parameter's start and length in the shard form
        pieces: list[int] = []
        self.shard_numel = 0
        for placement in placements:
            before, _, after = placement.grid
            length = max(before * placement.chunk * after, 1)
            filler = -length % ALIGNMENT
            self.spans.append((self.shard_numel, math.prod(placement.local_shape(part))))
            self._wholes.append(_geometry(placement.shape, self.shard_numel * parts))
            self._rows.append(_geometry((parts, length), self.shard_numel * parts))
            pieces += [length, filler] if filler else [length]
            self.shard_numel += length + filler
        self.pieces = tuple(pieces)
        self.full_numel = self.shard_numel * parts
        self._reordered = [i for i, p in enumerate(placements) if p.grid[0] > 1 and p.chunk < p.grid[1]]

    def region(self, shard: FlatBuffer, index: int) -> FlatBuffer:
        return shard.part(*self.spans[index])

    def whole(self, full: Tensor, index: int) -> Tensor:
        return full.as_strided(*self._wholes[index])

    def to_wholes(self, full: Tensor) -> None:
        """Reorders the result of an all-gather, so that `whole` is valid."""
        for index in self._reordered:
            pieces = self._row(full, index).clone()
            for in_whole, in_pieces in self._pairs(self.whole(full, index), pieces, index):
                in_whole.copy_(in_pieces)

    def to_pieces(self, full: Tensor) -> None:
        """Undoes `to_wholes`, before a reduce-scatter."""
        for index in self._reordered:
            whole = self.whole(full, index).clone()
            for in_whole, in_pieces in self._pairs(whole, self._row(full, index), index):
                in_pieces.copy_(in_whole)

    def _row(self, full: Tensor, index: int) -> Tensor:
        return full.as_strided(*self._rows[index])

    def _pairs(self, whole: Tensor, pieces: Tensor, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields matching views of the two orders: all the full chunks, then the short one."""
        placement = self.placements[index]
        (before, length, after), chunk = placement.grid, placement.chunk
        count, rest = divmod(length, chunk)
        whole = whole.view(before, length, after)
        chunks = whole[:, : count * chunk].unflatten(1, (count, chunk)).transpose(0, 1)
        yield chunks, pieces[:count, : before * chunk * after].view(count, before, chunk, after)
        if rest:
            yield whole[:, count * chunk :], pieces[count, : before * rest * after].view(before, rest, after)


def _geometry(shape: tuple[int, ...], offset: int) -> tuple[tuple[int, ...], list[int], int]:
    """The arguments of `as_strided` for a contiguous view of a flat tensor that begins its storage."""
    return shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))], offset
