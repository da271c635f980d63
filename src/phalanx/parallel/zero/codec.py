"""Converts between the form in which a bucket's weights are stored and the form in which the model computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from phalanx.distributed import Group, Work
from phalanx.distributed.transports.single_rank import DONE

Allocate = Callable[[int, torch.dtype], Tensor]


class Codec(Protocol):
    @property
    def stored_dtype(self) -> torch.dtype: ...

    def stored_numel(self, numel: int) -> int:
        """Returns how many stored elements hold `numel` weights."""

    def all_gather(
        self, full: Tensor, stored: Tensor, group: Group, pieces: Sequence[int], allocate: Allocate, *, what: str
    ) -> Work:
        """Starts to fill `full` with the decoded shards of all ranks. The narrower of the two forms should travel."""


@dataclass(frozen=True)
class Cast:
    """Stores each weight as one element: in the compute type, or in fp32 where the master weights serve as storage."""

    stored_dtype: torch.dtype

    def stored_numel(self, numel: int) -> int:
        return numel

    def all_gather(
        self, full: Tensor, stored: Tensor, group: Group, pieces: Sequence[int], allocate: Allocate, *, what: str
    ) -> Work:
        if group.size == 1:
            full.copy_(stored)
            return DONE
        if stored.dtype != full.dtype:
            stored = allocate(stored.numel(), full.dtype).copy_(stored)
        return group.all_gather(full, stored, pieces, what=what)
