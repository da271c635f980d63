"""Maps a rank's shards to a checkpoint's tensors: `weights/NAME`, and `optimizer/NAME/KEY` for optimizer state.

The first data rank holds a part of each of its stages' parameters, so its shards tell what there is, and what small
state goes with it. State that one rank holds whole is described and written by that rank. int8 moments are written in
bf16, which holds them exactly and depends on no layout.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.loading import Checkpoint
from phalanx.checkpoint.saving import SavedShard
from phalanx.checkpoint.tree import decode, encode
from phalanx.distributed import Group, LocalWork, all_or_none
from phalanx.distributed.journal import type_name
from phalanx.distributed.layout import Shard
from phalanx.distributed.whole_state import WHOLE_KEY
from phalanx.errors import UsageError
from phalanx.runtime.device import HOST
from phalanx.runtime.moments import FLOAT_FORMS, INT8_KEY, KEYS, Int8Moments
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, MemoryStore, Stores
from phalanx.runtime.torch_private import tree_map_only


def describe(shards: Sequence[Shard]) -> dict[str, Any]:
    return {shard.placement.names[0]: {**_outline(shard), "small": _small(shard)} for shard in shards}


def describe_whole(shards: Sequence[Shard], host: Group) -> dict[str, Any]:
    """Describes the parameters whose optimizer state one rank holds whole, for all stages. Collective."""
    own = {}
    with all_or_none(host, "engine.save()"):
        for kept in filter(None, map(_kept, shards)):
            tree, tensors = _encoded_small(kept)
            types = {key: [type_name(tensor.dtype), tensor.shape] for key, tensor in tensors.items()}
            own[kept.placement.names[0]] = {**_outline(kept), "whole": {"small": tree, "tensors": types}}
    by_rank = host.exchange(own, what="engine.save()")
    return {name: {**entry, "shape": tuple(entry["shape"])} for theirs in by_rank for name, entry in theirs.items()}


def owned_shards(
    shards: Sequence[Shard], exposed: Collection[Shard], swapped: Mapping[Shard, FlatBuffer]
) -> Iterator[SavedShard]:
    """Yields what this rank saves. `exposed` master weights are the model's own memory; `swapped` ones replace them."""
    for shard in shards:
        name = shard.placement.names[0]
        if shard.owned and shard.master.numel:
            yield _saved(f"weights/{name}", shard, swapped.get(shard, shard.master), exposed=shard in exposed)
            yield from (_saved(f"optimizer/{name}/{key}", shard, buffer) for key, buffer in _buffers(shard).items())
        if kept := _kept(shard):
            yield from (_saved(f"optimizer/{name}/{key}", kept, buffer) for key, buffer in _buffers(kept).items())
            for key, tensor in _encoded_small(kept)[1].items():
                buffer = MemoryBuffer(tensor.view(-1), MemoryStore(HOST))
                yield SavedShard(f"optimizer/{name}/{key}", (0,) * tensor.dim(), tuple(tensor.shape), buffer, False)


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
    for shard in shards:
        name = shard.placement.names[0]
        if shard.master.numel:
            yield from _fill(shard.master, shard, checkpoint, f"weights/{name}")
        keeper: Shard | None = shard
        if whole := shard.state.get(WHOLE_KEY):
            whole.has_begun, keeper = True, whole.kept
        is_optimized = shard.parameter.requires_grad or shard.parameter in optimized
        if keeper and is_optimized and math.prod(keeper.shape):
            yield from _restore_state(keeper, checkpoint, described[name], stores)


def _restore_state(shard: Shard, checkpoint: Checkpoint, entry: Mapping[str, Any], stores: Stores) -> LocalWork:
    """Adam's moments go straight into this engine's form, since the checkpoint's may not fit in its memory."""
    prefix, earlier, numel = f"optimizer/{shard.placement.names[0]}", shard.state, math.prod(shard.shape)
    small = _read_small(checkpoint, prefix, **entry["whole"]) if "whole" in entry else entry["small"]
    shard.state = tree_map_only(Tensor, lambda value: value.to(stores.update_device) if value.dim() else value, small)
    dtypes = {key: getattr(torch, kind) for key, kind in entry["slabs"].items()}
    if (
        dtypes.keys() == set(KEYS) and stores.moments == "int8" and shard.parameter.requires_grad
    ):  # a frozen one may yet be resharded
        shard.state[INT8_KEY] = moments = earlier.get(INT8_KEY) or Int8Moments.zeros(stores.optimizer, numel)
        both = (_pieces(shard, checkpoint, f"{prefix}/{key}", torch.float32) for key in KEYS)
        yield from moments.fill((mean, square) for (_, mean), (_, square) in zip(*both, strict=True))
        return
    if stores.moments == "bf16":
        dtypes = dict.fromkeys(dtypes, FLOAT_FORMS["bf16"])
    for key, dtype in dtypes.items():
        buffer = earlier.get(key)
        if not isinstance(buffer, FlatBuffer) or buffer.dtype != dtype:
            buffer = stores.optimizer.allocate(numel, dtype)
        shard.state[key] = buffer
        yield from _fill(buffer, shard, checkpoint, f"{prefix}/{key}")


def _read_small(checkpoint: Checkpoint, prefix: str, small: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    def read(key: str) -> Tensor:
        kind, shape = tensors[key]
        return checkpoint.read(f"{prefix}/{key}", shape, [slice(0, size) for size in shape], getattr(torch, kind))

    return decode(small, read)


def _fill(buffer: FlatBuffer, shard: Shard, checkpoint: Checkpoint, key: str) -> LocalWork:
    for start, values in _pieces(shard, checkpoint, key, buffer.widest):
        yield buffer.part(start, values.numel()).put(values)


def _pieces(shard: Shard, checkpoint: Checkpoint, key: str, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    return shard.placement.read(shard.part, partial(checkpoint.read, key, shard.placement.whole_shape, dtype=dtype))


def _saved(key: str, shard: Shard, buffer: FlatBuffer, *, exposed: bool = False) -> SavedShard:
    region = shard.placement.slices(shard.part)
    offsets, shape = tuple(part.start for part in region), tuple(part.stop - part.start for part in region)
    runs = (split.dim, split.in_whole(region[split.dim])) if (split := shard.placement.split) else None
    return SavedShard(key, offsets, shape, buffer, exposed, runs)


def _outline(shard: Shard) -> dict[str, Any]:
    slabs = {key: type_name(buffer.dtype) for key, buffer in _buffers(shard).items()}
    return {"shape": shard.placement.whole_shape, "slabs": slabs}


def _buffers(shard: Shard) -> dict[str, FlatBuffer]:
    if INT8_KEY in shard.state:
        return shard.state[INT8_KEY].decoded()
    return {key: value for key, value in shard.state.items() if isinstance(value, FlatBuffer)}


def _small(shard: Shard) -> dict[str, Any]:
    entries = ((key, value) for key, value in shard.state.items() if key not in (INT8_KEY, WHOLE_KEY))
    return {key: value for key, value in entries if not isinstance(value, FlatBuffer)}


def _encoded_small(kept: Shard) -> tuple[Any, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    return encode(_small(kept), f"the optimizer state of {kept.placement.names[0]}", tensors), tensors


def _kept(shard: Shard) -> Shard | None:
    """Returns the whole state, if this rank holds any for the parameter."""
    kept = shard.state[WHOLE_KEY].kept if WHOLE_KEY in shard.state else None
    return kept if kept and kept.state else None
