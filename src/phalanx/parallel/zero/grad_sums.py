"""Reduces a bucket's gradient over the ranks, by all-reduce or reduce-scatter, and accumulates it over a step.

The sum lives with the optimizer state. Where that is on the device, reductions write straight into it. Otherwise each
reduction fills a temporary buffer, whose norm is taken before it is offloaded.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from phalanx.distributed import Group, Work
from phalanx.parallel.zero.bucket import Bucket
from phalanx.runtime import native
from phalanx.runtime.norm import sum_of_squares
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, PendingFetch, Stores

Completion = Callable[[], None]  # waits for a reduction, and completes it


def accumulate(total: Tensor, term: Tensor) -> None:
    """Adds `term` to `total`, without the fp32 copy that torch makes of a narrower term on the CPU."""
    widens = total.dtype == torch.float32 and term.dtype in (torch.bfloat16, torch.float16)
    plain = type(term) is Tensor and term.layout == torch.strided and term.shape == total.shape and not term.is_neg()
    if widens and plain and all(t.is_cpu and t.is_contiguous() for t in (total, term)) and native.serves(total.device):
        native.extension.accumulate(
            total.data_ptr(), *native.typed_address(term), term.numel(), torch.get_num_threads()
        )
    else:
        total.add_(term)


class GradientSum:
    """One bucket's reduced gradient in a step. `add` issues the collective."""

    def __init__(self, bucket: Bucket, stores: Stores) -> None:
        self.bucket, self._stores = bucket, stores
        self._device, self._offloaded = stores.device.place, stores.optimizer is not stores.device
        self._all_reduces = bucket.stage == 0 or bucket.group.size == bucket.replicas.size == 1  # so it is all-reduced
        # The sum's storage for each type, with each parameter's part of it. It outlives a step only if offloaded.
        self._homes: dict[torch.dtype, tuple[FlatBuffer, list[FlatBuffer]]] = {}
        self._total: FlatBuffer | None = None  # this step's, in the shard form
        self.regions: list[FlatBuffer] = []
        self._squares: list[Tensor] = []  # the norm of an offloaded sum, taken while it was on the device

    @property
    def started(self) -> bool:
        return self._total is not None

    def clear(self) -> None:
        self._total, self.regions = None, []
        if not self._offloaded:  # the next forward pass can use the memory
            self._homes.clear()

    def new_local(self, dtype: torch.dtype) -> Tensor:
        """Returns a buffer for this rank's own gradients, in the full form."""
        if self._all_reduces and not self._offloaded and not self.started:
            return self._home(dtype)[0].read(self._device)
        return self._stores.buffer(self.bucket.layout.full_numel, dtype)

    def add(self, local: Tensor, *, accumulated: bool) -> Completion:
        """Starts to reduce `local` over the ranks. If it was `accumulated`, the sum reuses its memory."""
        layout, what, earlier = self.bucket.layout, f"reduction of {self.bucket.name}", self._total
        borrows = accumulated and not self._all_reduces and not self._offloaded and earlier is None
        if borrows:
            self._total = MemoryBuffer(local[: layout.shard_numel], self._stores.device)
            self.regions = self._regions(self._total)
        elif earlier is None:
            self._total, self.regions = self._home(local.dtype)
        assert self._total is not None
        direct = not self._all_reduces and not self._offloaded and not borrows
        if self._all_reduces:
            summed, work = local, self.bucket.replicas.all_reduce(local, what=what)
        else:
            summed = self._total.read(self._device) if direct else self._stores.buffer(layout.shard_numel, local.dtype)
            layout.to_pieces(local)
            adds = direct and earlier is not None
            work = self.bucket.group.reduce_scatter(summed, local, layout.pieces, accumulate=adds, what=what)
        return partial(
            self._complete, work, summed, earlier.fetch(self._device) if earlier and not direct else None, local
        )

    def join_replicas(self, replicas: Group) -> Completion:
        assert self._total is not None
        summed = self._total.read(self._device)
        work = replicas.all_reduce(summed, what=f"sum of {self.bucket.name} over the replicas")
        return partial(self._complete, work, summed, None)

    def norm_terms(self) -> list[Tensor]:
        """Returns the tensors whose squares are this rank's share of the norm.

        Over all ranks each element counts once.
        """
        if self._offloaded:
            return self._squares
        return [
            region.read(self._device)
            for region, shard in zip(self.regions, self.bucket.shards, strict=True)
            if shard.owned
        ]

    def _complete(self, work: Work, summed: Tensor, earlier: PendingFetch | None, *_in_use: Tensor) -> None:
        assert self._total is not None
        work.wait()
        if earlier:
            summed = summed.add_(earlier()) if self._offloaded else earlier().add_(summed)
        if self._offloaded:
            spans = (
                span for span, shard in zip(self.bucket.layout.spans, self.bucket.shards, strict=True) if shard.owned
            )
            self._squares = [sum_of_squares([summed.narrow(0, *span) for span in spans], self._device).sqrt()]
        self._total.put(summed)

    def _home(self, dtype: torch.dtype) -> tuple[FlatBuffer, list[FlatBuffer]]:
        if dtype not in self._homes:
            numel = self.bucket.layout.shard_numel
            if self._offloaded:
                home = self._stores.optimizer.allocate(numel, dtype, travels=True)
            else:
                home = MemoryBuffer(torch.empty(numel, dtype=dtype, device=self._device), self._stores.device)
            self._homes[dtype] = home, self._regions(home)
        return self._homes[dtype]

    def _regions(self, total: FlatBuffer) -> list[FlatBuffer]:
        return [self.bucket.layout.region(total, index) for index in range(len(self.bucket.shards))]
