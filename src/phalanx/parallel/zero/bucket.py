"""A bucket stores the values of parameters that share a unit, a type and whether they train.

| stage | compute copy | master (trainable only) |
| 0     | whole        | whole |
| 1, 2  | whole        | this rank's shard |
| 3     | shard        | this rank's shard |

In fp32 the two are one buffer where their form and their store agree. A frozen bucket has only the compute copy,
and `frozen.py` keeps the precision that the cast would lose.
At stage 3 a GPU keeps no compute copy beside a master: each all-gather casts the master.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from phalanx.distributed import Group, Work
from phalanx.distributed.layout import Placement, Shard
from phalanx.distributed.mesh import BucketGroups
from phalanx.parallel.zero.bucket_layout import BucketLayout
from phalanx.parallel.zero.codec import Cast, Codec
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, Stores


class Bucket:
    def __init__(
        self,
        members: Sequence[tuple[nn.Parameter, Placement]],
        dtype: torch.dtype,
        groups: BucketGroups,
        stores: Stores,
        *,
        stage: int,
    ) -> None:
        """`dtype` is the compute type. The placements are sharded over `groups.shards`."""
        self.parameters = [parameter for parameter, _ in members]
        self.dtype, self.stage, self._stores = dtype, stage, stores
        self.group, self.replicas = groups
        self.copies: Group | None = None  # the ranks of a pipeline that hold these same parameters
        self.trains = self.parameters[0].requires_grad
        self.layout = layout = BucketLayout([placement for _, placement in members], self.group.rank)
        first, last = members[0][1].names[0], members[-1][1].names[0]
        self.name = first if first == last else f"{first} .. {last}"
        store = stores.parameters if stage == 3 else stores.device
        if stage == 3 and self.trains and store is stores.optimizer and store.recasts_weights:
            dtype = torch.float32
        self.codec: Codec = Cast(dtype)
        stored = self.codec.stored_numel(layout.shard_numel if stage == 3 else layout.full_numel)
        self.values = store.allocate(stored, self.codec.stored_dtype, travels=True)
        same = not self.trains or (dtype == torch.float32 and stage in (0, 3) and store is stores.optimizer)
        self.master = self.values if same else stores.optimizer.allocate(layout.shard_numel, torch.float32)
        self.shards = [
            Shard(*member, self.group.rank, layout.region(self.master, i)) for i, member in enumerate(members)
        ]

    @property
    def full(self) -> Tensor:
        """Stages 0 to 2: the memory of the model's own parameters."""
        assert isinstance(self.values, MemoryBuffer)
        return self.values.tensor

    def all_gather(self, full: Tensor, stored: Tensor) -> Work:
        """Stage 3: starts to fill `full` from every rank's stored shard. `to_wholes` must follow."""
        what = f"gather of {self.name}"
        return self.codec.all_gather(full, stored, self.group, self.layout.pieces, self._stores.buffer, what=what)

    def all_gather_updated(self, source: FlatBuffer) -> Work:
        """Stages 1 and 2: starts to all-gather the updated shards into the model. `to_wholes` must follow."""
        shard = source.read(self.full.device)
        return self.group.all_gather(self.full, shard, self.layout.pieces, what=f"gather of {self.name}")

    def adopt(self, index: int) -> None:
        """Carries the script's own edit of a whole parameter over to the master."""
        self.shards[index].master.put(self.edited(index, self.layout.whole(self.full, index)))

    def edited(self, index: int, whole: Tensor) -> Tensor:
        """Returns new master weights for a parameter that now holds `whole`. Unchanged elements keep their bits."""
        shard = self.shards[index]
        mine = shard.placement.cut(whole, shard.part)
        master = shard.master.read(mine.device).view(shard.shape)
        return torch.where(master.to(self.dtype) == mine, master, mine)

    def whole(self, index: int, dtype: torch.dtype) -> Tensor:
        """All-gathers one parameter's master weights into a new tensor on the device. Collective."""
        shard, device = self.shards[index], self._stores.device.place
        alone = BucketLayout([shard.placement], shard.part)
        mine = torch.empty(alone.shard_numel, dtype=dtype, device=device)
        for start, run in shard.master.runs(16 << 20):
            mine[start : start + run.numel] = run.read(device)
        if self.group.size == 1:
            return alone.whole(mine, 0)
        full = mine.new_empty(alone.full_numel)
        self.group.all_gather(full, mine, alone.pieces, what=f"gather of {shard.placement.names[0]}").wait()
        alone.to_wholes(full)
        return alone.whole(full, 0)
