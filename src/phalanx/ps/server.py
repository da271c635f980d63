"""The two processes that run no script of the user's: a server, and BytePS's scheduler, which only holds the store."""

import time

from phalanx.distributed.group import cause_of
from phalanx.distributed.monitor import has_given_up
from phalanx.errors import ClusterError
from phalanx.ps.connection import Member
from phalanx.ps.environment import PsCluster, Tuning
from phalanx.ps.rank_info import ENDED, FAILURE, WORKERS, open_store, seat_server
from phalanx.record import recorder

_GRACE_SECONDS = 5  # after a failure, for the other processes to end


def serve() -> int:
    """Returns how many bytes it has summed, once its workers have left."""
    tuning = Tuning.read()
    try:
        seat = seat_server(tuning.timeout)
    except RuntimeError as error:
        raise ClusterError(f"a server lost the job's store before any worker came: {cause_of(error)}") from error
    if not seat:
        return 0
    member = Member(seat, tuning)
    progress_thread, failure = member.progress_thread, f"{member.names[seat.rank]} was stopped"
    recorder.note("do", "its work as a parameter server")
    try:
        progress_thread.deserted.wait()
        failure = progress_thread.broken  # type: ignore[assignment]
        if failure:
            recorder.fail(echo := ClusterError(f"{member.names[seat.rank]} stops: {failure}").blaming())
            raise echo
    finally:
        member.leave(failure)
    return progress_thread.summed_bytes


def schedule() -> None:
    if not (cluster := PsCluster.read()).is_distributed:
        return
    timeout = Tuning.read().timeout
    store, _ = open_store(cluster, timeout, is_holder=True)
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
