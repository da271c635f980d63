"""How much of its device's memory this process uses, and how much more it could get."""

import resource
import sys
from typing import NamedTuple

import psutil
import torch

from phalanx.runtime.host_memory import free_memory


class MemoryUse(NamedTuple):
    """In bytes. On the CPU, `used` and `peak` are resident sizes."""

    used: int
    peak: int  # of the process so far
    free: int  # shared with the device's other processes


def memory_use(device: torch.device) -> MemoryUse:
    if device.type != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return MemoryUse(psutil.Process().memory_info().rss, peak, free_memory())
    statistics, (free, total) = torch.cuda.memory_stats_as_nested_dict(device), torch.cuda.mem_get_info(device)
    allocated, reserved = statistics["allocated_bytes"]["all"], statistics["reserved_bytes"]["all"]["current"]
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return MemoryUse(allocated["current"], allocated["peak"], min(free + reserved, allowed) - allocated["current"])
