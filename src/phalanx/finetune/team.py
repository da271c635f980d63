"""The ranks of a job, outside the engine. A fault that any of them finds is raised on all, so one can report it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from phalanx.comm import connect, join_world
from phalanx.errors import ConfigError, DataError, Error, UsageError

T = TypeVar("T")
JOINING_SECONDS = 600
PATIENCE_SECONDS = 6 * 3600  # a rank waits this long for another's download; a rank that dies is noticed at once


class Stopped(Error):
    """Every rank raises this at the same point, with the same message."""


class Team:
    def __init__(self) -> None:
        self._world = world = join_world(JOINING_SECONDS)
        self.rank, self.size, self.is_main = world.rank, world.size, world.rank == 0
        self._group = connect(
            world,
            range(world.size),
            name="job",
            device=torch.device("cpu"),
            transport="auto",
            timeout=PATIENCE_SECONDS,
            host=True,
        )

    def exchange(self, value: Any, what: str) -> list[Any]:
        return self._group.exchange(value, what=what)

    def together(self, what: str, action: Callable[[], T]) -> T:
        """Runs `action` on every rank, and raises `Stopped` on all if it is refused on any."""
        fault = None
        try:
            result = action()
        except (ConfigError, DataError, UsageError) as error:
            fault = str(error)
        faults = self.exchange(fault, what)
        for rank, fault in enumerate(faults):
            if fault is not None:
                raise Stopped(fault if rank == 0 else f"rank {rank}: {fault}")
        return result

    def on_main(self, what: str, action: Callable[[], object]) -> None:
        self.together(what, action if self.is_main else lambda: None)

    def download_once(self, what: str, load: Callable[[bool], T]) -> T:
        """The first rank of each host calls `load(True)`, which may download. Then the others call `load(False)`."""
        first = self._world.local_rank == 0
        early = self.together(what, lambda: [load(True)] if first else [])
        return self.together(what, lambda: early[0] if first else load(False))

    def say(self, line: str) -> None:
        if self.is_main:
            print(line, flush=True)

    def close(self) -> None:
        self._group.close()
