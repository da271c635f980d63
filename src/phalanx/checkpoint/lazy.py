"""Tensors that are known by type and shape, and are read or computed only when asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Slices = tuple[slice, ...]  # of leading dimensions; () is the whole
Compute = Callable[[], Mapping[str, Tensor]]


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[Slices], Tensor]  # on the CPU; not to be written to

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Latest:
    """Holds the results of one computation at a time, for tensors that are made together and read one by one."""

    def __init__(self) -> None:
        self._compute: Compute | None = None
        self._results: Mapping[str, Tensor] = {}

    def read(self, compute: Compute, name: str, region: Slices) -> Tensor:
        if compute is not self._compute:
            self._compute, self._results = None, {}
            self._compute, self._results = compute, compute()
        return self._results[name][region]
