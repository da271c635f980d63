"""Each parameter's names, global shape and local shard. Sharding produces the layout; the optimizer reads it.

A parameter is sharded along one dimension into equal chunks, of which the last may be short or empty. A shard is
therefore one slice of it, which can be stored and resharded for any other number of ranks.

Tensor or expert parallelism comes first: it gives each rank some runs of one dimension, and ZeRO shards those.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed.group import Group
from phalanx.distributed.mesh import Mesh
from phalanx.runtime.storage import FlatBuffer

_UNEVEN = 1.05  # a largest part this many times the mean is worth cutting another dimension
_READ_ELEMENTS = 1 << 22  # a larger shard is read some rows at a time

Run = tuple[int, int]  # a start and a length


def even_run(length: int, parts: int, part: int) -> Run:
    """Returns the start and length of one part of a dimension.

    The first parts are longer by one, as in `tensor_split`.
    """
    each, rest = divmod(length, parts)
    return part * each + min(part, rest), each + (part < rest)


@dataclass(frozen=True)
class TensorSplit:
    """A parameter under tensor or expert parallelism.

    Each rank has a run of each section, as of a fused query, key and value.
    """

    shape: tuple[int, ...]  # of the whole
    dim: int
    sections: tuple[int, ...]
    parts: int
    part: int = 0
    unit: int = 1  # so many neighbouring indices stay together
    of_experts: bool = False

    def group(self, mesh: Mesh) -> Group:
        """Returns the ranks that hold the parts."""
        return mesh.expert_parts if self.of_experts else mesh.tensor

    @property
    def length(self) -> int:
        return self.shape[self.dim]

    def runs(self, part: int) -> list[Run]:
        starts = accumulate(self.sections, initial=0)
        within = (even_run(section // self.unit, self.parts, part) for section in self.sections)
        return [(start + at * self.unit, n * self.unit) for start, (at, n) in zip(starts, within, strict=False)]

    def shape_of(self, part: int) -> tuple[int, ...]:
        return *self.shape[: self.dim], sum(length for _, length in self.runs(part)), *self.shape[self.dim + 1 :]

    def cut(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, *run) for run in self.runs(self.part)], self.dim)

    def join(self, parts: list[Tensor]) -> Tensor:
        pieces = (each.split([n for _, n in self.runs(part)], self.dim) for part, each in enumerate(parts))
        return torch.cat([piece for section in zip(*pieces, strict=True) for piece in section], self.dim)

    def in_whole(self, local: slice) -> list[Run]:
        """Returns where a stretch of this rank's runs lies in the whole parameter."""
        found, at = [], 0
        for start, length in self.runs(self.part):
            first, end = max(local.start, at), min(local.stop, at + length)
            if first < end:
                found.append((start + first - at, end - first))
            at += length
        return found


@dataclass(frozen=True)
class Placement:
    names: tuple[str, ...]  # several when tied
    shape: tuple[int, ...]  # if it is split, of this rank's runs
    parts: int
    split: TensorSplit | None = None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.split.shape if self.split else self.shape

    @cached_property
    def dim(self) -> int:
        """The first dimension that divides evenly enough, or else the one that divides most evenly."""
        excess = [-(-size // self.parts) * self.parts / size if size else 1 for size in self.shape or (1,)]
        return next((dim for dim, ratio in enumerate(excess) if ratio <= _UNEVEN), excess.index(min(excess)))

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """The shape as (before, sharded dimension, after)."""
        sizes = self.shape or (1,)
        return math.prod(sizes[: self.dim]), sizes[self.dim], math.prod(sizes[self.dim + 1 :])

    @cached_property
    def chunk(self) -> int:
        return -(-self.grid[1] // self.parts)

    def region(self, part: int) -> tuple[int, int]:
        """Returns the start and length of a shard along `dim`."""
        start = min(part * self.chunk, self.grid[1])
        return start, min(self.chunk, self.grid[1] - start)

    def local_shape(self, part: int) -> tuple[int, ...]:
        if self.parts == 1:
            return self.shape
        return (*self.shape[: self.dim], self.region(part)[1], *self.shape[self.dim + 1 :])

    def slices(self, part: int) -> tuple[slice, ...]:
        """Returns a shard as an index of the whole. A scalar's is empty, and only part 0 holds it."""
        start, length = self.region(part)
        return tuple(slice(start, start + length) if d == self.dim else slice(0, n) for d, n in enumerate(self.shape))

    def read(self, part: int, read_slice: Callable[[tuple[slice, ...]], Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yields a shard's values, some rows at a time, from slices of the whole. Each has its offset in the shard."""
        if not (region := self.slices(part)):
            yield 0, read_slice(region)
            return
        first, end, row = region[0].start, region[0].stop, math.prod(self.local_shape(part)[1:])
        for start in range(first, end, rows := max(_READ_ELEMENTS // row, 1)):
            some = (slice(start, min(start + rows, end)), *region[1:])
            if self.split:
                dim, runs = self.split.dim, self.split.in_whole(some[self.split.dim])
                regions = [(*some[:dim], slice(at, at + length), *some[dim + 1 :]) for at, length in runs]
            yield (start - first) * row, torch.cat([*map(read_slice, regions)], dim) if self.split else read_slice(some)

    def cut_whole(self, whole: Tensor, part: int) -> Tensor:
        """The same as `cut`, of a tensor that tensor parallelism has not yet split."""
        return self.cut(self.split.cut(whole) if self.split else whole, part)

    def cut(self, whole: Tensor, part: int) -> Tensor:
        if self.parts == 1:
            return whole
        return (whole if self.shape else whole[None]).narrow(self.dim, *self.region(part))


@dataclass(eq=False)
class Shard:
    """This rank's shard of a parameter. Each buffer holds its elements, flat."""

    parameter: nn.Parameter
    placement: Placement
    part: int
    master: FlatBuffer  # fp32; a frozen parameter's is its compute copy, unless that is rounded
    owned: bool = True  # of the ranks that hold this shard, one measures and saves it
    state: dict[str, Any] = field(default_factory=dict)  # the optimizer's: flat buffers, and small values
    grad: FlatBuffer | None = None  # summed over the data ranks; None when no rank used the parameter
    copy: FlatBuffer | None = None  # where an update also writes the master, in the compute type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.local_shape(self.part)

    def refresh_copy(self, device: torch.device) -> None:
        if self.copy:
            for start, run in self.master.runs(8 << 20):
                copy = self.copy.part(start, run.numel)
                copy.put(copy.blank(device).copy_(run.read(device)))


Holders = Mapping[nn.Parameter, tuple[int, ...]]  # the ranks of a pipeline that hold each one; the first owns it


def parameter_names(model: nn.Module) -> dict[nn.Parameter, tuple[str, ...]]:
    names: dict[nn.Parameter, tuple[str, ...]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter] = (*names.get(parameter, ()), name)
    return names
