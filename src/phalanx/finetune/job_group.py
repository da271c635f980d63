"""The ranks of a job, outside the engine. A fault that any of them finds is raised on all, so one can report it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console

from phalanx.distributed import Group, Monitor, connect, join_world, raise_on_all_ranks
from phalanx.distributed.consistency import require_same_start
from phalanx.distributed.mesh import NODE_LOCAL_KEYS
from phalanx.errors import ClusterError, ConfigError, DataError, Error, UsageError, escaped_lines
from phalanx.finetune.config import JobConfig

T = TypeVar("T")
JOINING_SECONDS = 600
OPENING_SECONDS = 60  # the least timeout for work that shows no progress, such as opening a file or a tokenizer
ERROR_SECONDS = 30  # a rank with an error waits this long to learn whether the others have it too
# A host may have its own device, and its own path to a file. What the paths lead to is compared later.
_OWN_TO_A_HOST: Any = {"output_dir": True, "data": {"path"}, "engine": NODE_LOCAL_KEYS}


class Stopped(Error):
    """Every rank raises this at the same point, with the same message."""


class JobGroup:
    def __init__(self, timeout: float = JOINING_SECONDS) -> None:
        """`timeout` limits the wait for the other ranks to connect."""
        self._world = world = join_world(timeout)
        self.rank, self.size, self.is_main = world.rank, world.size, world.rank == 0
        self.is_multi_node = world.local_size < world.size
        patience = max(timeout, JOINING_SECONDS)
        self._watch = Monitor(world, patience, will_move=True, joining=timeout)
        self._group = self._join("job", timeout, watched=True)
        self._group.timeout = patience
        self._errors, self._has_parted = self._join("errors", ERROR_SECONDS), False
        self.console = Console(quiet=not self.is_main)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """An exchange waits only this long while no rank moves."""
        usual, self._group.timeout = self._group.timeout, seconds
        try:
            yield
        finally:
            self._group.timeout = usual

    def opening(self, job: JobConfig) -> AbstractContextManager[None]:
        return self.within(max(job.engine.timeout, OPENING_SECONDS))

    @property
    def communicator(self) -> Group:
        """For the collective work that a job has in common with the engine."""
        return self._group

    def move_records(self, records: Path) -> None:
        self._watch.move(records.parent)

    def exchange(self, value: Any, what: str) -> list[Any]:
        return self._group.exchange(value, what=what)

    def together(self, what: str, action: Callable[[], T]) -> T:
        """Runs `action` on every rank, and raises `Stopped` on all if it is refused on any."""
        stop = None
        try:
            result = action()
        except (ConfigError, DataError, UsageError) as error:
            stop = Stopped(str(error) if self.is_main else f"rank {self.rank}: {error}")
        raise_on_all_ranks(partial(self.exchange, what=what), stop)
        return result

    def on_main(self, what: str, action: Callable[[], object]) -> None:
        self.together(what, action if self.is_main else lambda: None)

    def from_main(self, what: str, action: Callable[[], Any]) -> Any:
        """The same, and gives every rank the result, a JSON value."""
        return self.exchange(self.together(what, action if self.is_main else lambda: None), what)[0]

    def require_same_job(self, job: JobConfig) -> None:
        self.require_same(job.model_dump(mode="json", exclude=_OWN_TO_A_HOST))

    def require_same(self, facts: Mapping[str, Any]) -> None:
        require_same_start(self._group, facts, "comparing the ranks")

    def all_meet_with(self, error: Exception) -> bool:
        """Whether every rank has this error, so that one can speak for all. A rank that died or stalled has none."""
        if not self._has_parted:
            cause = str(error) if isinstance(error, ClusterError | OSError) else None
            try:
                self._has_parted = any(other != cause for other in self._errors.exchange(cause, what="stopping"))
            except ClusterError:
                self._has_parted = True
        return not self._has_parted

    def download_once(self, what: str, load: Callable[[bool], T]) -> T:
        """The first rank of each host calls `load(True)`, which may download. Then the others call `load(False)`."""
        first = self._world.local_rank == 0
        early = self.together(what, lambda: [load(True)] if first else [])
        return self.together(what, lambda: early[0] if first else load(False))

    def say(self, line: str) -> None:
        self.console.out(escaped_lines(line), highlight=False)

    def close(self) -> None:
        self._watch.close()
        self._errors.close()
        self._group.close()

    def _join(self, name: str, timeout: float, *, watched: bool = False) -> Group:
        world, cpu = self._world, torch.device("cpu")
        return connect(
            world,
            range(world.size),
            name=name,
            device=cpu,
            transport="auto",
            timeout=timeout,
            host=True,
            watched=watched,
        )
