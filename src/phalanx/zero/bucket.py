"""A bucket stores the values of parameters that share a unit, a type and whether they train.

| stage | compute copy | master (trainable only) |
| 0     | `full`       | whole; it is `full` itself in fp32 |
| 1, 2  | `full`       | this rank's shard |
| 3     | `shard`      | this rank's shard; it is `shard` itself in fp32 |
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from phalanx.comm import Group
from phalanx.layout import Placement, Shard
from phalanx.zero.packing import Packing


class Bucket:
    def __init__(
        self,
        members: Sequence[tuple[nn.Parameter, Placement]],
        dtype: torch.dtype,
        stage: int,
        group: Group,
        device: torch.device,
    ) -> None:
        self.parameters = [parameter for parameter, _ in members]
        self.dtype, self.stage, self._group = dtype, stage, group
        self._part = group.rank if stage else 0
        self.packing = packing = Packing([placement for _, placement in members], self._part)
        first, last = members[0][1].names[0], members[-1][1].names[0]
        self.name = first if first == last else f"{first} .. {last}"
        # The compute copy: in the shard form at stage 3, else in the full form.
        self.values = torch.zeros(packing.shard_numel if stage == 3 else packing.full_numel, dtype=dtype, device=device)
        self.master: Tensor | None = None
        self.shards: list[Shard] = []
        if self.parameters[0].requires_grad:
            same = dtype == torch.float32 and stage in (0, 3)
            self.master = self.values if same else torch.zeros(packing.shard_numel, dtype=torch.float32, device=device)
            self.shards = [Shard(*member, self._part, packing.box(self.master, i)) for i, member in enumerate(members)]

    def load(self, index: int, value: Tensor) -> None:
        """Sets a parameter to rank 0's `value`. Collective."""
        placement = self.packing.placements[index]
        dtype = self.dtype if self.master is None else torch.float32
        whole = torch.empty(placement.shape, dtype=dtype, device=self.values.device)
        if self._group.rank == 0:
            whole.copy_(value)
        self._group.broadcast(whole, 0, what=f"broadcast of {placement.names[0]}").wait()
        if self.shards:
            self.shards[index].master.copy_(placement.cut(whole, self._part))
        if self.stage == 3:
            self.packing.box(self.values, index).copy_(placement.cut(whole, self._part))
        else:
            self.packing.whole(self.values, index).copy_(whole)

    def adopt(self, index: int) -> None:
        """Carries the script's own edit of a whole parameter over to the master. Other elements keep their bits."""
        shard = self.shards[index]
        edited = shard.placement.cut(self.packing.whole(self.values, index), self._part)
        shard.master.copy_(torch.where(shard.master.to(self.dtype) == edited, shard.master, edited))

    def collect(self) -> list[Tensor]:
        """New whole copies of the parameters on the CPU, from the masters where there are any. Collective."""
        full = self.values if self.master is None else self.master
        if self.stage == 3 or (self.stage and self.master is not None):
            shard, full = full, full.new_empty(self.packing.full_numel)
            self._group.all_gather(full, shard, self.packing.pieces, what=f"gather of {self.name}").wait()
            self.packing.to_wholes(full)
        return [self.packing.whole(full, index).to("cpu", copy=True) for index in range(len(self.parameters))]
