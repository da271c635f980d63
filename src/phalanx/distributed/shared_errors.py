"""Raises one rank's error on all ranks, so that none is left waiting for it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from phalanx.distributed.group import Group
from phalanx.errors import ClusterError, ConfigError, DataError, Error, UsageError
from phalanx.record import recorder

LocalWork = Generator[Any, None, Any]  # yields whenever it has made progress, and returns a JSON value

BUILDING = "Engine()"  # the call in which an engine is put together


def raise_on_all_ranks(exchange: Callable[[Any], list[Any]], error: Error | None, result: Any = None) -> list[Any]:
    """Returns each rank's JSON `result`, unless a rank has an `error`. Then all ranks raise the first rank's.

    `exchange` all-gathers a JSON value. The error's class must derive directly from `Error`.
    """
    outcomes = exchange({"result": result} if error is None else {"kind": type(error).__name__, "message": str(error)})
    failed = [rank for rank, outcome in enumerate(outcomes) if "result" not in outcome]
    if not failed:
        return [outcome["result"] for outcome in outcomes]
    kinds, first = {kind.__name__: kind for kind in Error.__subclasses__()}, outcomes[failed[0]]
    shared = kinds[first["kind"]](first["message"]).blaming(failed, here=error is not None)
    raise shared from (error and error.__cause__)


def located(cause: Exception, call: str, group: Group) -> Error:
    """Restates this rank's error with the call and the rank in which it arose."""
    kind = next((kind for kind in (ConfigError, DataError, UsageError) if isinstance(cause, kind)), ClusterError)
    error = kind(f"{call} on rank {group.rank}: {cause}" if group.size > 1 else f"{call}: {cause}")
    error.__cause__ = cause
    return error


def run_or_raise(group: Group, call: str, work: LocalWork | None) -> list[Any]:
    """Runs long local work, such as writing files, and returns each rank's result: None for a rank without work.

    The watchdog hears of its progress. So work that advances may outlast the timeout, and stuck work does not.
    """
    result = failure = None
    try:
        while work:
            next(work)
            recorder.progress()
    except StopIteration as end:
        result = end.value
    except (Error, OSError) as error:
        failure = located(error, call, group)
    return raise_on_all_ranks(partial(group.exchange, what=call), failure, result)


@contextmanager
def all_or_none(group: Group, call: str) -> Iterator[None]:
    """A short block with no collective in it, which succeeds on all ranks or raises on all."""
    failure = None
    try:
        yield
    except (Error, OSError) as error:
        failure = located(error, call, group)
    raise_on_all_ranks(partial(group.exchange, what=call), failure)
