"""The memory that this process can get: the node's, or less where a container or Slurm sets a limit."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = {  # by controller: the mount, the limit's file, and the line of memory.stat that cannot be reclaimed
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def free_memory(root: Path = Path("/")) -> int:
    try:
        available = [_field(root / "proc/meminfo", "MemAvailable:") * 1024]
    except OSError:  # macOS
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for limit, folder, used in _limits(root):
        with suppress(OSError):
            available.append(limit - _field(folder / "memory.stat", used))
    return max(min(available), 0)


def memory_limit(root: Path = Path("/")) -> int:
    """Returns the most memory that this process could ever get, including swap."""
    try:
        total, swap = (_field(root / "proc/meminfo", name) * 1024 for name in ("MemTotal:", "SwapTotal:"))
    except OSError:  # macOS, whose swap grows as it is needed
        return sys.maxsize
    return min([total, *(limit for limit, _, _ in _limits(root))]) + swap


def _limits(root: Path) -> Iterator[tuple[int, Path, str]]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUPS:
                mount, limit, used = _CGROUPS[controller]
                own = Path(path.lstrip("/"))
                for folder in (root / mount / group for group in (own, *own.parents)):
                    with suppress(OSError, ValueError):  # not mounted here, or "max"
                        yield int((folder / limit).read_text()), folder, used


def _field(path: Path, name: str) -> int:
    if found := re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE):
        return int(found[1])
    raise OSError(f"{path} has no {name}")
