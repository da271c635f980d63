"""The two processes that run no user script: a server, and BytePS's scheduler, which only serves the store."""

import time

from phalanx.distributed.group import cause_of
from phalanx.distributed.monitor import has_given_up
from phalanx.errors import ClusterError
from phalanx.ps.connection import Connection
from phalanx.ps.environment import PsCluster, PsSettings
from phalanx.ps.rank_info import ENDED, FAILURE, WORKERS, locate_server, open_store
from phalanx.record import recorder

_GRACE_SECONDS = 5  # after a failure, for the other processes to end


def serve() -> int:
    """Runs a server until its workers have left, and returns how many bytes it has summed."""
    settings = PsSettings.read()
    try:
        info = locate_server(settings.timeout)
    except RuntimeError as error:
        raise ClusterError(f"a server lost the job's store before any worker came: {cause_of(error)}") from error
    if not info:
        return 0
    connection = Connection(info, settings)
    progress_thread, name = connection.progress_thread, connection.names[info.rank]
    failure: str | None = f"{name} was stopped"
    recorder.note("do", "its work as a parameter server")
    try:
        progress_thread.finished.wait()
        failure = progress_thread.failure
        if failure:
            secondary = ClusterError(f"{name} stops: {failure}").blaming()
            recorder.fail(secondary)
            raise secondary
    finally:
        connection.leave(failure)
    return progress_thread.summed_bytes


def schedule() -> None:
    """Runs the scheduler until every process has ended, or the job has failed."""
    if not (cluster := PsCluster.read()).is_distributed:
        return
    timeout = PsSettings.read().timeout
    store, _ = open_store(cluster, timeout, is_server=True)
    failed_at = None
    while not store.check([WORKERS]) or store.add(ENDED, 0) < int(store.get(WORKERS)) + cluster.servers:
        if store.check([FAILURE]) or has_given_up(store):
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at > _GRACE_SECONDS:
                break
        time.sleep(0.1)
    if store.check([FAILURE]) or failed_at:
        cause = store.get(FAILURE).decode() if store.check([FAILURE]) else "it hangs; see the workers' output"
        raise ClusterError(f"the job failed: {cause}").blaming()


if __name__ == "__main__":
    serve()
