"""The ranks of a job, outside the engine. An error that any of them finds is raised on all, so one can report it."""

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
JOIN_SECONDS = 600
STARTUP_SECONDS = 60  # the least timeout for work that shows no progress, such as opening a file or a tokenizer
ERROR_SECONDS = 30  # a rank with an error waits this long to learn whether the others have it too
# A node may have its own device, and its own path to a file. What the paths lead to is compared later.
_NODE_LOCAL_DATA = {"path", "sources", "validation_file", "chat_template", "cache", "num_proc"}
_NODE_LOCAL_KEYS: Any = {"output_dir": True, "data": _NODE_LOCAL_DATA, "engine": NODE_LOCAL_KEYS}


class JobStopped(Error):
    """Every rank raises this at the same point, with the same message."""


class JobGroup:
    """A CPU process group over all ranks, with the collective calls by which a job keeps them in step."""

    def __init__(self, timeout: float = JOIN_SECONDS) -> None:
        """`timeout` limits the wait for the other ranks to connect."""
        self._world = world = join_world(timeout)
        self.rank, self.local_rank, self.size, self.is_main = world.rank, world.local_rank, world.size, world.rank == 0
        self.local_size, self.is_multi_node = world.local_size, world.local_size < world.size
        long_timeout = max(timeout, JOIN_SECONDS)
        self._monitor = Monitor(world, long_timeout, will_move=True, joining=timeout)
        self._group = self._join("job", timeout, watched=True)
        self._group.timeout = long_timeout
        self._errors, self._errors_differ = self._join("errors", ERROR_SECONDS), False
        self.console = Console(quiet=not self.is_main)

    @contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        """Sets how long an exchange inside the block waits while no rank makes progress."""
        usual, self._group.timeout = self._group.timeout, seconds
        try:
            yield
        finally:
            self._group.timeout = usual

    def startup_timeout(self, job: JobConfig) -> AbstractContextManager[None]:
        """Sets the timeout for the work before the first step."""
        return self.timeout(max(job.engine.timeout, STARTUP_SECONDS))

    @property
    def communicator(self) -> Group:
        """The underlying group, for the collective work that a job has in common with the engine."""
        return self._group

    def move_records(self, records: Path) -> None:
        self._monitor.move(records.parent)

    def exchange(self, value: Any, what: str) -> list[Any]:
        return self._group.exchange(value, what=what)

    def run_on_all(self, what: str, action: Callable[[], T]) -> T:
        """Runs `action` on every rank, and raises `JobStopped` on all if it is refused on any."""
        stop = None
        try:
            result = action()
        except (ConfigError, DataError, UsageError) as error:
            stop = JobStopped(str(error) if self.is_main else f"rank {self.rank}: {error}")
        raise_on_all_ranks(partial(self.exchange, what=what), stop)
        return result

    def run_on_main(self, what: str, action: Callable[[], object]) -> None:
        """Runs `action` on rank 0, and raises `JobStopped` on all ranks if it is refused."""
        self.run_on_all(what, action if self.is_main else lambda: None)

    def broadcast_result(self, what: str, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0 as `run_on_main` does, and returns its result, a JSON value, on every rank."""
        return self.exchange(self.run_on_all(what, action if self.is_main else lambda: None), what)[0]

    def require_same_job(self, job: JobConfig) -> None:
        self.require_same(job.model_dump(mode="json", exclude=_NODE_LOCAL_KEYS))

    def require_same(self, facts: Mapping[str, Any]) -> None:
        require_same_start(self._group, facts, "comparing the ranks")

    def all_failed_with(self, error: Exception) -> bool:
        """Returns whether every rank has this error, so that one can report it. A dead or stalled rank has none."""
        if not self._errors_differ:
            cause = str(error) if isinstance(error, ClusterError | OSError) else None
            try:
                self._errors_differ = any(other != cause for other in self._errors.exchange(cause, what="stopping"))
            except ClusterError:
                self._errors_differ = True
        return not self._errors_differ

    def download_once(self, what: str, load: Callable[[bool], T]) -> T:
        """The first rank of each node calls `load(True)`, which may download. Then the others call `load(False)`."""
        first = self.local_rank == 0
        early = self.run_on_all(what, lambda: [load(True)] if first else [])
        return self.run_on_all(what, lambda: early[0] if first else load(False))

    def log(self, line: str) -> None:
        """Prints a line on rank 0."""
        self.console.out(escaped_lines(line), highlight=False)

    def close(self) -> None:
        self._monitor.close()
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
