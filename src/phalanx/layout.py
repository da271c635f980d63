"""Each parameter's names, global shape and local box. Sharding produces the layout; the optimizer reads it.

A parameter is cut along one dimension into equal chunks, of which the last may be short or empty. A rank
therefore holds one box of it, which can be stored and cut again for any other number of ranks.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn


@dataclass(frozen=True)
class Placement:
    names: tuple[str, ...]  # several when tied
    shape: tuple[int, ...]
    parts: int

    @cached_property
    def dim(self) -> int:
        """The first dimension that gives every rank a part, else the longest."""
        sizes = self.shape or (1,)
        return next((dim for dim, size in enumerate(sizes) if size >= self.parts), sizes.index(max(sizes)))

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """The shape as (before, cut dimension, after)."""
        sizes = self.shape or (1,)
        return math.prod(sizes[: self.dim]), sizes[self.dim], math.prod(sizes[self.dim + 1 :])

    @cached_property
    def chunk(self) -> int:
        return -(-self.grid[1] // self.parts)

    def box(self, part: int) -> tuple[int, int]:
        """Start and length of a part along `dim`."""
        start = min(part * self.chunk, self.grid[1])
        return start, min(self.chunk, self.grid[1] - start)

    def local_shape(self, part: int) -> tuple[int, ...]:
        if self.parts == 1:
            return self.shape
        return (*self.shape[: self.dim], self.box(part)[1], *self.shape[self.dim + 1 :])

    def cut(self, whole: Tensor, part: int) -> Tensor:
        if self.parts == 1:
            return whole
        return (whole if self.shape else whole[None]).narrow(self.dim, *self.box(part))


@dataclass(eq=False)
class Shard:
    """This rank's box of a trainable parameter. The tensors are contiguous and have the box's shape."""

    parameter: nn.Parameter
    placement: Placement
    part: int
    master: Tensor  # fp32
    grad: Tensor | None = None  # summed over the data ranks; None when no rank used the parameter
    copy: Tensor | None = None  # where an update also writes the master, in the compute type


def parameter_names(model: nn.Module) -> dict[nn.Parameter, tuple[str, ...]]:
    names: dict[nn.Parameter, tuple[str, ...]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter] = (*names.get(parameter, ()), name)
    return names
