"""Closes a job's engine."""

from collections.abc import Iterator
from contextlib import contextmanager

from phalanx.engine import Engine, EngineInternals
from phalanx.finetune.job_group import JobStopped


@contextmanager
def closing_on_error(engine: Engine) -> Iterator[None]:
    """Closes the engine if the block fails. The ranks wait for each other only if all are known to have that error."""
    try:
        yield
    except BaseException as error:
        EngineInternals(engine).discard(None if isinstance(error, JobStopped) else error)
        raise
