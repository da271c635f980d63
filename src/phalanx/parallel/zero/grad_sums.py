"""Reduces a bucket's gradient over the ranks, by all-reduce or reduce-scatter, and accumulates it over a step.

The sum lives with the optimizer state. Where that is on the device, reductions write straight into it. Otherwise each
reduction fills a temporary buffer. A step's last reduction goes on to the sum over the replicas, and takes the norm.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.distributed import Group
from phalanx.distributed.transports.single_rank import DONE
from phalanx.parallel.zero.bucket import Bucket
from phalanx.runtime import native
from phalanx.runtime.norm import partial_norms
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, Stores

Reduction = Iterator[bool]  # each `next` waits for one collective, and yields True if it has issued another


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
        self._has_replicas = not self._all_reduces and bucket.replicas.size > 1
        # The sum's storage for each type, with each parameter's part of it. It outlives a step only if offloaded.
        self._homes: dict[torch.dtype, tuple[FlatBuffer, list[FlatBuffer]]] = {}
        self._total: FlatBuffer | None = None  # this step's, in the shard form
        self.regions: list[FlatBuffer] = []
        self._is_joined = False  # whether the total holds the other replicas' gradients too
        self._norms: list[Tensor] | None = None  # of the total as it is now

    @property
    def started(self) -> bool:
        return self._total is not None

    @property
    def lacks_replicas(self) -> bool:
        return self._has_replicas and not self._is_joined

    def clear(self) -> None:
        self._total, self.regions, self._is_joined, self._norms = None, [], False, None
        if not self._offloaded:  # the next forward pass can use the memory
            self._homes.clear()

    def new_local(self, dtype: torch.dtype) -> Tensor:
        """Returns a buffer for this rank's own gradients, in the full form."""
        if self._all_reduces and not self._offloaded and not self.started:
            return self._home(dtype)[0].read(self._device)
        return self._stores.buffer(self.bucket.layout.full_numel, dtype)

    def add(self, local: Tensor, *, accumulated: bool, is_last: bool) -> Reduction:
        """Reduces `local` over the ranks. If it was `accumulated`, the sum reuses its memory.

        `is_last` is a forecast, which must be the same on all ranks. If it is wrong, that only costs time.
        """
        bucket, what, earlier = self.bucket, f"reduction of {self.bucket.name}", self._total
        layout, is_late = bucket.layout, self._is_joined
        borrows = accumulated and not self._all_reduces and not self._offloaded and earlier is None
        if borrows:
            self._total = MemoryBuffer(local[: layout.shard_numel], self._stores.device)
            self.regions = self._regions(self._total)
        elif earlier is None:
            self._total, self.regions = self._home(local.dtype)
        assert self._total is not None
        direct = not (self._all_reduces or self._offloaded or borrows or is_late)
        if self._all_reduces:
            summed, work = local, bucket.replicas.all_reduce(local, what=what)
        else:
            summed = self._total.read(self._device) if direct else self._stores.buffer(layout.shard_numel, local.dtype)
            layout.to_pieces(local)
            adds = direct and earlier is not None
            work = bucket.group.reduce_scatter(summed, local, layout.pieces, accumulate=adds, what=what)
        fetched = earlier.fetch(self._device) if earlier and not direct else None
        # Where the transport has finished, `local` can serve the next unit, and the sum is still in the cache. But
        # replicas may have different transports, and must issue their sum at the same point.
        if work is not DONE or self._has_replicas or self._offloaded:
            yield True
        work.wait()
        del local
        if is_late:
            yield from self._all_reduce(summed, bucket.replicas)
        if fetched:
            summed = summed.add_(fetched()) if self._offloaded else fetched().add_(summed)
        if is_last and self.lacks_replicas:
            self._is_joined = True
            yield from self._all_reduce(summed, bucket.replicas)
        self._keep(summed, is_final=is_last and not bucket.copies)

    def join(self, replicas: Group) -> Reduction:
        """Sums the total over ranks that hold the same shard."""
        assert self._total is not None
        summed = self._total.read(self._device)
        yield from self._all_reduce(summed, replicas)
        self._keep(summed, is_final=False)

    def norm_terms(self) -> list[Tensor]:
        """Returns tensors whose squares are this rank's share of the squared norm.

        Over all ranks each element counts once.
        """
        assert self._total is not None
        return self._owned(self._total.read(self._device)) if self._norms is None else self._norms

    def _all_reduce(self, summed: Tensor, replicas: Group) -> Reduction:
        work = replicas.all_reduce(summed, what=f"sum of {self.bucket.name} over the replicas")
        yield True
        work.wait()

    def _keep(self, summed: Tensor, *, is_final: bool) -> None:
        """Stores a new total. One that is offloaded will not be on the device again, so its norm is always taken."""
        assert self._total is not None
        self._norms = partial_norms(self._owned(summed), self._device) if is_final or self._offloaded else None
        self._total.put(summed)

    def _owned(self, total: Tensor) -> list[Tensor]:
        """Returns this rank's parts of `total`, with neighbours joined."""
        runs: list[list[int]] = []
        for (start, length), shard in zip(self.bucket.layout.spans, self.bucket.shards, strict=True):
            if shard.owned and runs and runs[-1][1] == start:
                runs[-1][1] += length
            elif shard.owned:
                runs.append([start, start + length])
        return [total[start:end] for start, end in runs]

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
