"""`zero.reshard`: which gathered units ZeRO-3 keeps, so that it need not all-gather them again.

The collective schedule is the same whatever is kept. An all-gather of a unit that is already kept is simply skipped.
Invariant: what is kept changes only at an op of the schedule, at a barrier or at a write, so all ranks skip alike.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from phalanx.distributed import Work
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.world import node_identity
from phalanx.parallel.zero.bucket import Bucket
from phalanx.runtime.device import current_stream, gpu_identity
from phalanx.runtime.memory_use import memory_use

Reshard = bool | Literal["auto"]

_GROWTH = 1.1  # a step counts as measured if its inputs are at most this much larger than those of one that was
_LOCAL_TRANSPORTS = ("shm", "solo")  # an all-gather is only a copy


class GatheredUnit:
    """The full buffers of a unit's buckets, from the moment at which their all-gathers are issued."""

    def __init__(
        self, buckets: Sequence[Bucket], buffers: list[Tensor], works: list[Work], device: torch.device
    ) -> None:
        self.buffers, self._buckets, self._works = buffers, buckets, works
        self.stream = current_stream(device)  # which allocated them
        self._versions: list[int] = []

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works = []

    def complete(self) -> None:
        """Makes the buffers hold whole parameters. May be called again."""
        if not self._versions:
            self.wait()
            for bucket, full in zip(self._buckets, self.buffers, strict=True):
                bucket.layout.to_wholes(full)
            self._versions = [full._version for full in self.buffers]

    def changed_bucket(self) -> Bucket | None:
        """Returns a bucket whose gathered values the script has written to."""
        for number, version in enumerate(self._versions):
            if self.buffers[number]._version != version:
                return self._buckets[number]
        return None


class _Step(NamedTuple):
    size: tuple[int, ...]
    used: int  # bytes, when it began


class KeptUnits:
    """Keeps units from their first all-gather until the weights change: all of them, none, or those that fit.

    Under `auto`, a `train_step` keeps as many as fit into half of the memory that such steps have left unused on every
    rank. A step with larger inputs than any that was measured keeps none, and nothing is kept between steps.
    """

    def __init__(self, mesh: Mesh, reshard: Reshard) -> None:
        self._mesh, self.keeps_all = mesh, reshard is False
        is_local = mesh.bucket_groups(sharded=True).shards.transport_name in _LOCAL_TRANSPORTS
        self._measures = reshard == "auto" and not is_local and mesh.pipeline_size == 1  # a pipeline holds all anyway
        self._home = zlib.crc32((gpu_identity(mesh.device) or node_identity()).encode())  # whose memory ranks share
        self.units: dict[int, GatheredUnit] = {}
        self._sizes: list[int] = []  # of the units, in bytes
        self.first = 0  # the units from this one on are kept
        self._step: _Step | None = None
        self._offer: tuple[int, int, int] | None = None  # for the next barrier: the home, its free bytes, and our need
        self._measured: tuple[int, ...] | None = None  # the largest inputs
        self._need = self._kept_bytes = 0  # what a step takes beyond what it began with; and what this one may keep
        mesh.sync.register("reshard", self)

    def follow(self, units: Sequence[Sequence[Bucket]]) -> None:
        """Begins again with new buckets."""
        self._sizes = [sum(bucket.layout.full_numel * bucket.dtype.itemsize for bucket in unit) for unit in units]
        self._step = self._measured = None
        self._allow(0)

    def announce_step(self, micro_batches: Sequence[Sequence[Tensor]]) -> None:
        """Takes the input tensors of a `train_step`, before the barrier with which that begins."""
        if not self._measures:
            return
        elements = max((sum(tensor.numel() for tensor in tensors) for tensors in micro_batches), default=0)
        shapes = (tensor.shape for tensors in micro_batches for tensor in tensors if not tensor.is_nested)
        longest = max((length for shape in shapes for length in shape), default=0)  # attention may grow with its square
        size, memory = (elements, longest, len(micro_batches) > 1), memory_use(self._mesh.device)
        is_known = bool(self._measured) and all(
            now <= _GROWTH * most for now, most in zip(size, self._measured or (), strict=True)
        )
        self._step = _Step(size, memory.used)
        self._offer = self._home, memory.free * is_known, int(self._need * _GROWTH**2)

    def drop(self) -> None:
        """Frees all units, on all ranks at the same point."""
        for unit in self.units.values():
            unit.wait()
        self.units.clear()

    def end_update(self) -> None:
        """Learns what the step needed. The first teaches nothing, since it allocates the optimizer state."""
        self.drop()
        step, self._step = self._step, None
        if step and self._measured is None:
            self._measured = ()
        elif step:
            self._need = max(self._need, memory_use(self._mesh.device).peak - step.used - self._kept_bytes)
            self._measured = tuple(map(max, step.size, self._measured or step.size))

    # What the synchronizer calls

    def drain(self) -> None:
        pass

    def serve(self, request: str) -> None:
        raise AssertionError("nothing is requested")

    def report(self) -> Any:
        return "changed" if any(unit.changed_bucket() for unit in self.units.values()) else self._offer

    def agree(self, reports: Sequence[Any]) -> None:
        offers, self._offer = reports[: self._mesh.working], None
        if "changed" in offers or not self.keeps_all:
            self.drop()
        room = 0
        if all(isinstance(offer, list) for offer in offers):
            sharers = Counter(home for home, _, _ in offers)
            room = min(free // sharers[home] - need for home, free, need in offers) // 2
        self._allow(room)
        if any(offers):
            self._kept_bytes = sum(self._sizes[self.first :])

    def _allow(self, room: int) -> None:
        """Keeps the last units that fit. The backward pass needs those first."""
        room, self.first = sys.maxsize if self.keeps_all else room, len(self._sizes)
        while self.first and (room := room - self._sizes[self.first - 1]) >= 0:
            self.first -= 1
