"""Connects a worker or server to the job's other processes, and starts its recorder and its progress thread."""

import os
import socket
from collections.abc import Hashable, Sequence
from contextlib import ExitStack

from phalanx.distributed import Monitor, World
from phalanx.distributed.consistency import first_different, loaded_versions, require_same_versions
from phalanx.distributed.group import cause_of
from phalanx.distributed.messaging import MessageChannel
from phalanx.distributed.store_scope import StoreScope
from phalanx.distributed.world import await_all_ranks
from phalanx.errors import ClusterError, ConfigError
from phalanx.ps.deadlock import DeadlockDetector
from phalanx.ps.environment import PsSettings
from phalanx.ps.progress_thread import ProgressThread
from phalanx.ps.rank_info import RankInfo
from phalanx.ps.routes import Routes
from phalanx.record import recorder

_SECONDS_AFTER_A_FAILURE = 2.0


class Connection:
    """One worker's or server's connection to the job. Making one is collective."""

    def __init__(self, info: RankInfo, settings: PsSettings) -> None:
        self.info, self.timeout = info, settings.timeout
        try:
            with ExitStack() as on_failure:
                self._connect(settings, on_failure)
                on_failure.pop_all()
        except (ClusterError, ConfigError, RuntimeError) as error:
            message = f"rank {info.rank} could not join the job: {cause_of(error)}"
            if info.servers:
                message += f" (ranks from {info.workers} are servers)"
            info.report_end(message)
            if isinstance(error, ConfigError):
                raise
            raise ClusterError(message).like(error) from error

    def leave(self, failure: str | None) -> None:
        """Disconnects. `failure` is a sentence on why the job cannot go on."""
        with recorder.timed(self.timeout):
            self.progress_thread.close(_SECONDS_AFTER_A_FAILURE if failure else 2 * self.timeout, failure)
            self.info.report_end(failure)
        if not self.info.has_scheduler:
            self._monitor.detach()
        self._monitor.close()

    def _connect(self, settings: PsSettings, on_failure: ExitStack) -> None:
        info = self.info
        if interface := os.environ.get("DMLC_INTERFACE"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # A server may have another build of torch, such as one without CUDA.
        release = {name: version for name, version in loaded_versions().items() if name == "phalanx"}
        facts = [[release, socket.gethostname(), info.worker_id, settings.part_bytes]]
        machines: Sequence[str] = ("here",)
        scope, self.deadlock_detector = None, None
        if info.size > 1:
            scope = StoreScope("ps", self.timeout, info.store, info.rank).next()
            machines = await_all_ranks(scope, info.size, info.address)
            self.deadlock_detector = DeadlockDetector(scope.child("waits"), info.rank, info.workers)
            facts = scope.share("facts", facts[0], range(info.size))
        releases, hostnames, worker_ids, sizes = zip(*facts, strict=True)
        require_same_versions(releases, hostnames)
        if odd := first_different(sizes[: info.workers]):
            raise ConfigError(f"BYTEPS_PARTITION_BYTES is {sizes[0]} on rank 0, but {sizes[odd]} on rank {odd}")
        self.routes = Routes(_routing_nodes(machines, worker_ids[: info.workers]), info.workers, sizes[0])
        here = machines[info.rank]
        world = World(info.rank, info.size, machines[: info.rank].count(here), machines.count(here))
        self._monitor = Monitor(world, self.timeout, store=info.store)
        on_failure.callback(self._monitor.close)
        with recorder.timed(self.timeout):
            channel = MessageChannel(scope, info.rank, info.size, self.routes.peers(info.rank))
        self.names = [
            f"rank {rank}" if rank < info.workers else f"server {rank - info.workers} (rank {rank}, on {name})"
            for rank, name in enumerate(hostnames)
        ]
        self.progress_thread = ProgressThread(info.rank, self.routes, self.names, channel, settings.credit)


def _routing_nodes(machines: Sequence[str], worker_ids: Sequence[int | None]) -> list[Hashable]:
    """Returns each rank's node for `Routes`. A job on one machine may emulate a larger one: each server is a node."""
    worker_nodes = list(zip(machines, worker_ids, strict=False))
    server_ranks = range(len(worker_ids), len(machines))
    if len(set(machines)) == 1:
        return [*worker_nodes, *server_ranks]
    by_machine = {node[0]: node for node in worker_nodes}
    return [*worker_nodes, *(by_machine.get(machines[rank], machines[rank]) for rank in server_ranks)]
