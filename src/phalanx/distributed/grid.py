"""Where each rank lies on the mesh's named axes. It is plain arithmetic, with no communication.

Ranks that exchange the most are neighbours, so the tensor axis is the innermost. Idle ranks come after the grid.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from phalanx.config import Config
from phalanx.errors import ConfigError

AXES = ("pipeline", "replica", "shard", "expert", "context", "tensor")  # from the outermost
PIPELINE, REPLICA, SHARD, EXPERT, CONTEXT, TENSOR = AXES
BATCH = (REPLICA, SHARD, EXPERT)  # the axes along which ranks get different samples
COPIES = (*BATCH, CONTEXT)  # those along which they compute with the same weights, apart from experts


@dataclass(frozen=True)
class RankGrid:
    sizes: Mapping[str, int]  # of each axis, in the order of `AXES`

    @staticmethod
    def of(config: Config, ranks: int) -> "RankGrid":
        """Lays out a job of this many ranks, or refuses a config that does not fit it."""
        shared = {PIPELINE: config.pipeline.size, CONTEXT: config.context.size, TENSOR: config.tensor.size}
        per_share, expert = math.prod(shared.values()), config.expert.size
        data = max(ranks // per_share, expert) if config.data_size == "auto" else config.data_size
        if data * per_share > ranks:
            keys = {"expert.size" if config.data_size == "auto" else "data_size": data}
            keys |= {f"{axis}.size": size for axis, size in shared.items()}
            (key, size), *others = ((key, size) for key, size in keys.items() if size > 1)
            times = "".join(f" times {key} {size}" for key, size in others)
            raise ConfigError(f"{key}: {size}{times} is more than the {ranks} ranks of this job")
        if data % config.zero.replicas:
            raise ConfigError(
                f"zero.replicas: {config.zero.replicas} does not divide the {data} data ranks; try {divisors(data)}"
            )
        replicas = config.zero.replicas if config.zero.stage else 1
        if (each := data // replicas) % expert:
            of_replica = " of a replica" if replicas > 1 else ""
            raise ConfigError(
                f"expert.size: {expert} does not divide the {each} data ranks{of_replica}; try {divisors(each)}"
            )
        sizes = {**shared, REPLICA: replicas, SHARD: each // expert, EXPERT: expert}
        return RankGrid({axis: sizes[axis] for axis in AXES})

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, rank: int, *axes: str) -> int:
        """Returns the rank's place in its group along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + rank // self._stride(axis) % self.sizes[axis]
        return index

    def peer(self, rank: int, axes: tuple[str, ...], index: int) -> int:
        """Returns the rank at place `index` of this rank's group along `axes`."""
        for axis in reversed(axes):
            index, coordinate = divmod(index, self.sizes[axis])
            rank += (coordinate - self.index(rank, axis)) * self._stride(axis)
        return rank

    def groups(self, *axes: str) -> list[list[int]]:
        """Returns every set of ranks that differ only along `axes`."""
        ranks = np.arange(self.size(*AXES)).reshape([self.sizes[axis] for axis in AXES])
        moved = np.moveaxis(ranks, [AXES.index(axis) for axis in axes], range(-len(axes), 0))
        return moved.reshape(-1, self.size(*axes)).tolist()

    def _stride(self, axis: str) -> int:
        return self.size(*AXES[AXES.index(axis) + 1 :])


def divisors(count: int, least: int = 1) -> str:
    """Lists the sizes that divide `count`, for a message."""
    return ", ".join(str(size) for size in range(least, count + 1) if count % size == 0)
