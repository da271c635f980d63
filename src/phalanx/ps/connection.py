"""Connects a seated process to the others, and starts its record and its station."""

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
from phalanx.ps.deadlock import Noticeboard
from phalanx.ps.environment import Tuning
from phalanx.ps.progress_thread import ProgressThread
from phalanx.ps.rank_info import RankInfo
from phalanx.ps.routes import Routes
from phalanx.record import recorder

_SECONDS_AFTER_A_FAILURE = 2.0


class Member:
    """A worker or a server. Making one is collective."""

    def __init__(self, seat: RankInfo, tuning: Tuning) -> None:
        self.seat, self.timeout = seat, tuning.timeout
        try:
            with ExitStack() as on_failure:
                self._connect(tuning, on_failure)
                on_failure.pop_all()
        except (ClusterError, ConfigError, RuntimeError) as error:
            ranks = f" (ranks from {seat.workers} are servers)" * bool(seat.servers)
            message = f"rank {seat.rank} could not join the job: {cause_of(error)}{ranks}"
            seat.report_end(message)
            if isinstance(error, ConfigError):
                raise
            raise ClusterError(message).like(error) from error

    def leave(self, failure: str | None) -> None:
        """`failure` is a sentence on why the job cannot go on."""
        with recorder.timed(self.timeout):
            self.progress_thread.close(_SECONDS_AFTER_A_FAILURE if failure else 2 * self.timeout, failure)
            self.seat.report_end(failure)
        if not self.seat.has_scheduler:
            self._watch.take_leave()
        self._watch.close()

    def _connect(self, tuning: Tuning, on_failure: ExitStack) -> None:
        seat = self.seat
        if interface := os.environ.get("DMLC_INTERFACE"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # A server may have another build of torch, such as one without CUDA.
        release = {name: version for name, version in loaded_versions().items() if name == "phalanx"}
        facts = [[release, socket.gethostname(), seat.host, tuning.part_bytes]]
        meeting, machines, self.board = None, ("here",), None
        if seat.size > 1:
            meeting = StoreScope("ps", self.timeout, seat.store, seat.rank).next()
            machines = await_all_ranks(meeting, seat.size, seat.address)  # type: ignore[assignment]
            self.board = Noticeboard(meeting.corner("waits"), seat.rank, seat.workers)
            facts = meeting.share("facts", facts[0], range(seat.size))
        releases, names, hosts, sizes = zip(*facts, strict=True)
        require_same_versions(releases, names)
        if odd := first_different(sizes[: seat.workers]):
            raise ConfigError(f"BYTEPS_PARTITION_BYTES is {sizes[0]} on rank 0, but {sizes[odd]} on rank {odd}")
        self.routes = Routes(_hosts(machines, hosts[: seat.workers]), seat.workers, sizes[0])
        here = machines[seat.rank]
        world = World(seat.rank, seat.size, machines[: seat.rank].count(here), machines.count(here))
        self._watch = Monitor(world, self.timeout, store=seat.store)
        on_failure.callback(self._watch.close)
        with recorder.timed(self.timeout):
            wire = MessageChannel(meeting, seat.rank, seat.size, self.routes.neighbours(seat.rank))
        self.names = [
            f"rank {rank}" if rank < seat.workers else f"server {rank - seat.workers} (rank {rank}, on {name})"
            for rank, name in enumerate(names)
        ]
        self.progress_thread = ProgressThread(seat.rank, self.routes, self.names, wire, tuning.credit)


def _hosts(machines: Sequence[str], numbers: Sequence[int | None]) -> list[Hashable]:
    """A job on one machine may be the rehearsal of a larger one, so there each server counts as a spare host."""
    of_workers = list(zip(machines, numbers, strict=False))
    beside = {host[0]: host for host in of_workers}
    servers = range(len(numbers), len(machines))
    is_rehearsal = len(set(machines)) == 1
    return [*of_workers, *(rank if is_rehearsal else beside.get(machines[rank], machines[rank]) for rank in servers)]
