"""Long local work on every rank, such as writing files, that ends on all ranks with the same outcome.

The watchdog hears of its progress. So work that is moving may outlast the timeout, and work that is stuck meets it.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from phalanx.distributed.group import Group
from phalanx.errors import ClusterError, ConfigError, DataError, Error, UsageError
from phalanx.record import recorder

LocalWork = Generator[Any, None, Any]  # yields whenever it has made progress, and returns a JSON value

BUILDING = "Engine()"  # the call in which an engine is put together

_ERRORS = {kind.__name__: kind for kind in (ConfigError, DataError, UsageError, ClusterError)}


def together(group: Group, call: str, job: LocalWork | None) -> list[Any]:
    """Each rank's result, on a host group; None for a rank without a job. A failure on one rank is raised on all."""
    outcome: dict[str, Any] = {"result": None}
    cause = None
    try:
        while job:
            next(job)
            recorder.progress()
    except StopIteration as end:
        outcome = {"result": end.value}
    except (Error, OSError) as error:
        kind = next((name for name, base in _ERRORS.items() if isinstance(error, base)), ClusterError.__name__)
        cause, outcome = error, {"error": kind, "message": str(error)}
    outcomes = group.exchange(outcome, what=call)
    if failed := [rank for rank, found in enumerate(outcomes) if "error" in found]:
        where, first = f"{call} on rank {failed[0]}" if group.size > 1 else call, outcomes[failed[0]]
        failure = _ERRORS[first["error"]](f"{where}: {first['message']}")
        raise failure.blaming(failed, here=cause is not None) from cause
    return [found["result"] for found in outcomes]


@contextmanager
def all_or_none(group: Group, call: str) -> Iterator[None]:
    """The same for a short block with no collective in it."""
    try:
        yield
    except (Error, OSError) as error:
        together(group, call, _raising(error))
    together(group, call, None)


def _raising(error: Exception) -> LocalWork:
    yield
    raise error
