"""`deepspeed.comm`: the script's own collectives, which are those of `torch.distributed` on its default group."""

import os
from typing import Any

import torch.distributed as dist  # noqa: TID251
from torch import Tensor

from phalanx.config import Config
from phalanx.distributed.world import join_with_a_group

__all__ = ["all_reduce", "get_local_rank", "get_world_group", "init_distributed"]

_RENAMED = {"allgather_fn": "all_gather_into_tensor", "reduce_scatter_fn": "reduce_scatter_tensor"}


def init_distributed(*arguments: Any, **options: Any) -> None:
    """Starts the default process group. The launcher's variables say how, so the arguments have no effect."""
    world = join_with_a_group(Config().timeout)
    os.environ.setdefault("LOCAL_RANK", str(world.local_rank))


def get_local_rank() -> int:
    return join_with_a_group(Config().timeout).local_rank


def get_world_group() -> Any:
    return dist.group.WORLD


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """Also takes the mean, which the default group's backend, Gloo, lacks in some releases."""
    if op == dist.ReduceOp.AVG:
        tensor.data.div_(dist.get_world_size(group))
        op = dist.ReduceOp.SUM
    return dist.all_reduce(tensor, op, group, async_op)


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(dist, _RENAMED.get(name, name)):
        raise AttributeError(f"deepspeed.comm.{name} is not supported, since torch.distributed has no such call")
    return getattr(dist, _RENAMED.get(name, name))
