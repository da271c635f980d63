"""A checksum of a tensor's values that does not depend on how it is sharded, or on the type that holds it.

It is the sum, modulo 2**64, of each value's fp32 bits times an odd number that follows from the value's place. So the
ranks compute those of their shards where the shards are, and add them up.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from phalanx.checkpoint.lazy import Slices
from phalanx.distributed.layout import Placement, Shard
from phalanx.record import recorder

TYPES = (torch.float32, torch.bfloat16, torch.float16)  # those whose values fp32 holds
_RUN_ELEMENTS = 1 << 20


def shard_fingerprint(shard: Shard, device: torch.device) -> int:
    placement, master = shard.placement, shard.master
    places = [torch.arange(part.start, part.stop, device="cpu") for part in placement.slices(shard.part)]
    if split := placement.split:
        runs = split.in_whole(placement.slices(shard.part)[split.dim])
        places[split.dim] = torch.cat([torch.arange(start, start + length, device="cpu") for start, length in runs])
    width = len(places[-1]) if len(places) > 1 else 1
    step = max(_RUN_ELEMENTS // width, 1) * width
    parts = (master.part(start, min(step, master.numel - start)) for start in range(0, master.numel, step))
    return _fingerprint(places, (part.read(device) for part in parts), device)


def whole_fingerprint(shape: Sequence[int], read: Callable[[Slices], Tensor]) -> int:
    """Reads the tensor some rows at a time."""
    if not math.prod(shape):
        return 0
    runs = (values for _, values in Placement((), tuple(shape), 1).read(0, read))
    return _fingerprint([torch.arange(length, device="cpu") for length in shape], runs, torch.device("cpu"))


def total(fingerprints: Iterable[int]) -> int:
    """Returns the fingerprint of a whole from those of its shards."""
    return sum(fingerprints) % 2**64


def _fingerprint(places: Sequence[Tensor], runs: Iterable[Tensor], device: torch.device) -> int:
    """`places` has, for each dimension, the indices in the whole. The runs hold whole rows of the last dimension."""
    factors = [_factors(indices, dim) for dim, indices in enumerate(places)]
    of_rows = torch.ones(1, dtype=torch.int64, device="cpu")
    of_columns = (factors.pop() if len(factors) > 1 else of_rows).to(device)
    for each in factors:
        of_rows = (of_rows[:, None] * each).flatten()
    of_rows, done = of_rows.to(device), 0
    result = torch.zeros((), dtype=torch.int64, device=device)
    for run in runs:
        bits = run.detach().float().contiguous().view(-1, len(of_columns)).view(torch.int32)
        result += ((bits * of_columns).sum(1) * of_rows[done : done + len(bits)]).sum()
        done += len(bits)
        recorder.progress()
    return total([int(result)])


def _factors(indices: Tensor, dim: int) -> Tensor:
    """Scrambles each index into an odd number. Checkpoints store the results, so the constants are part of a format."""
    mixed = indices + ((dim + 1) << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        mixed = mixed * multiplier
        mixed = mixed ^ ((mixed >> 32) & 0xFFFFFFFF)
    return mixed | 1
