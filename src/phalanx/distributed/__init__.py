"""Communication between ranks: the only caller of `torch.distributed`."""

from phalanx.distributed.connection import connect
from phalanx.distributed.group import Group, forbid_collectives
from phalanx.distributed.monitor import Monitor
from phalanx.distributed.shared_errors import LocalWork, all_or_none, raise_on_all_ranks, run_or_raise
from phalanx.distributed.transports.base import Work
from phalanx.distributed.world import World, join_world

__all__ = [
    "Group",
    "LocalWork",
    "Monitor",
    "Work",
    "World",
    "all_or_none",
    "connect",
    "forbid_collectives",
    "join_world",
    "raise_on_all_ranks",
    "run_or_raise",
]
