"""Long local work on every rank, such as writing files, that ends on all ranks with the same outcome.

The ranks keep in touch while they work. So work that is moving may outlast the group's timeout, and work
that is stuck still meets it.
"""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from phalanx.comm.group import Group
from phalanx.errors import ClusterError, ConfigError, DataError, Error, UsageError

Job = Generator[Any, None, Any]  # yields whenever it has made progress, and returns a JSON value

_ERRORS = {kind.__name__: kind for kind in (ConfigError, DataError, UsageError, ClusterError)}


def together(group: Group, call: str, job: Job | None) -> list[Any]:
    """Each rank's result, on a host group; None for a rank without a job. A failure on one rank is raised on all."""
    outcome: dict[str, Any] | None = None if job else {"result": None}
    cause = None
    while True:
        deadline = time.monotonic() + group.timeout / 4
        while job and outcome is None and time.monotonic() < deadline:
            try:
                next(job)
            except StopIteration as end:
                outcome = {"result": end.value}
            except (Error, OSError) as error:
                cause, outcome = error, {"error": type(error).__name__, "message": str(error)}
        outcomes = group.exchange(outcome, what=call)
        for rank, found in enumerate(outcomes):
            if found and "error" in found:
                if job:
                    job.close()
                where = f"{call} on rank {rank}" if group.size > 1 else call
                raise _ERRORS.get(found["error"], ClusterError)(f"{where}: {found['message']}") from cause
        if all(outcomes):
            return [found["result"] for found in outcomes]


@contextmanager
def all_or_none(group: Group, call: str) -> Iterator[None]:
    """The same for a short block with no collective in it."""
    try:
        yield
    except (Error, OSError) as error:
        together(group, call, _raising(error))
    together(group, call, None)


def _raising(error: Exception) -> Job:
    yield
    raise error
