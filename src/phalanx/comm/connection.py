"""Chooses a group's transport and connects it.

Invariant: the choice is a function of facts that all ranks have shared, so they choose, or refuse, alike.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from phalanx.comm.backends import GlooTransport, NcclTransport
from phalanx.comm.group import Group, cause_of
from phalanx.comm.meeting import Meeting
from phalanx.comm.solo import SoloTransport
from phalanx.comm.transport import Transport
from phalanx.comm.world import World, host_identity
from phalanx.errors import ClusterError, ConfigError


def connect(
    world: World,
    ranks: Sequence[int],
    *,
    name: str,
    device: torch.device,
    transport: Literal["auto", "torch", "shm"],
    timeout: float,
    host: bool = False,
) -> Group:
    """A group of `ranks`, numbered in rising order. All of the world calls it; an outsider gets a group of one."""
    ranks = sorted(ranks)
    device = torch.device("cpu") if host else torch.empty(0, device=device).device
    link: Transport = SoloTransport()
    if len(ranks) > 1:
        meeting = Meeting("groups", timeout).next()
        if device.type == "cuda":
            link = NcclTransport(dist.new_group(ranks, timedelta(seconds=timeout), "nccl"), device)
        elif world.rank in ranks:
            link = GlooTransport(meeting.store, ranks.index(world.rank), len(ranks), device, timeout)
    return Group(link, name, world.rank, device)
