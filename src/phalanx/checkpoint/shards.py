"""Maps a rank's shards to a checkpoint's tensors: `weights/NAME`, and `optimizer/NAME/KEY` for optimizer state.

The first data rank holds a part of each of its stages' parameters, so its shards tell what there is, and what small
state goes with it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.loading import Checkpoint
from phalanx.checkpoint.saving import SavedShard
from phalanx.distributed import Group, LocalWork
from phalanx.distributed.journal import type_name
from phalanx.distributed.layout import Shard
from phalanx.errors import UsageError
from phalanx.runtime.storage import FlatBuffer, Stores


def describe(shards: Sequence[Shard]) -> dict[str, Any]:
    return {
        shard.placement.names[0]: {
            "shape": shard.placement.whole_shape,
            "slabs": {key: type_name(buffer.dtype) for key, buffer in _buffers(shard).items()},
            "small": {key: value for key, value in shard.state.items() if not isinstance(value, FlatBuffer)},
        }
        for shard in shards
    }


def describe_whole(shards: Sequence[Shard], host: Group) -> dict[str, Any]:
    """Describes the parameters whose optimizer state one rank holds whole, for all stages. Collective."""
    return {}


def owned_shards(
    shards: Sequence[Shard], exposed: Collection[Shard], swapped: Mapping[Shard, FlatBuffer]
) -> Iterator[SavedShard]:
    """Yields what this rank saves. `exposed` master weights are the model's own memory; `swapped` ones replace them."""
    for shard in shards:
        if shard.owned and shard.master.numel:
            name, region = shard.placement.names[0], shard.placement.slices(shard.part)
            place = tuple(part.start for part in region), tuple(part.stop - part.start for part in region)
            runs = (split.dim, split.in_whole(region[split.dim])) if (split := shard.placement.split) else None
            yield SavedShard(f"weights/{name}", *place, swapped.get(shard, shard.master), shard in exposed, runs)
            for key, buffer in _buffers(shard).items():
                yield SavedShard(f"optimizer/{name}/{key}", *place, buffer, False, runs)


def require_same_shapes(saved: Mapping[str, Sequence[int] | None], ours: Mapping[str, Sequence[int] | None]) -> None:
    for name in {**ours, **saved}:
        if name not in saved or name not in ours:
            raise UsageError(f"it has no {name}" if name in ours else f"it holds {name}, which this model lacks")
        if saved[name] != ours[name]:
            raise UsageError(f"it holds {name} with shape {saved[name]}, and this model with {ours[name]}")


def restore(
    shards: Sequence[Shard],
    checkpoint: Checkpoint,
    described: Mapping[str, Any],
    stores: Stores,
    optimized: Collection[Tensor],
) -> LocalWork:
    """Loads the shards. A frozen parameter that an optimizer holds gets its state too, since it may be unfrozen."""
    for shard in (shard for shard in shards if shard.master.numel):
        name = shard.placement.names[0]
        yield from _fill(shard.master, shard, checkpoint, f"weights/{name}")
        if not shard.parameter.requires_grad and shard.parameter not in optimized:
            continue
        earlier = _buffers(shard)
        shard.state = {
            key: value.to(stores.update_device) if isinstance(value, Tensor) and value.dim() else value
            for key, value in described[name]["small"].items()
        }
        for key, kind in described[name]["slabs"].items():
            buffer, dtype = earlier.get(key), getattr(torch, kind)
            if buffer is None or buffer.dtype != dtype:
                buffer = stores.optimizer.allocate(shard.master.numel, dtype)
            shard.state[key] = buffer
            yield from _fill(buffer, shard, checkpoint, f"optimizer/{name}/{key}")


def _fill(buffer: FlatBuffer, shard: Shard, checkpoint: Checkpoint, key: str) -> LocalWork:
    read_slice = partial(checkpoint.read, key, shard.placement.whole_shape, dtype=buffer.widest)
    for start, values in shard.placement.read(shard.part, read_slice):
        yield buffer.part(start, values.numel()).put(values)


def _buffers(shard: Shard) -> dict[str, FlatBuffer]:
    return {key: value for key, value in shard.state.items() if isinstance(value, FlatBuffer)}
