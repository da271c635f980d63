"""Finds a process's rank in a job, and the job's store. Workers are the first ranks, and servers follow."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from phalanx.config.sections import int_from_env
from phalanx.distributed import join_world
from phalanx.distributed.store import bind_error_reason, connect_store, serve_store
from phalanx.errors import ClusterError, ConfigError
from phalanx.ps.environment import PsCluster, local_size
from phalanx.record.folders import SERVERS, WORKER_ENDED

WORKERS, ENDED, FAILURE = (f"phalanx/ps/{name}" for name in ("workers", "ended", "failure"))


@dataclass(frozen=True)
class RankInfo:
    rank: int
    workers: int
    servers: int
    local_rank: int = 0
    local_size: int = 1
    store: Any = None  # if it is not the default process group's
    address: str = "127.0.0.1"  # the store's
    worker_id: int | None = None  # DMLC_WORKER_ID
    has_scheduler: bool = False

    @property
    def size(self) -> int:
        return self.workers + self.servers

    def report_end(self, failure: str | None) -> None:
        if self.has_scheduler:
            with suppress(RuntimeError):
                if failure:
                    self.store.compare_set(FAILURE, "", failure)
                self.store.add(ENDED, 1)


def locate_worker(timeout: float) -> RankInfo:
    if SERVERS in os.environ:
        return _from_launcher(timeout)
    cluster, local_rank = PsCluster.read(), int_from_env("BYTEPS_LOCAL_RANK")
    if _is_of_process_group(cluster, local_rank):
        return _from_process_group(timeout)
    if local_rank is None and local_size() > 1:
        raise ConfigError(f"BYTEPS_LOCAL_SIZE is {local_size()} but BYTEPS_LOCAL_RANK is missing; bpslaunch sets it")
    rank, workers = cluster.rank_and_size(local_rank or 0, local_size())
    store, address = open_store(cluster, timeout, is_server=rank == 0 and not cluster.is_distributed)
    if (agreed := int(store.compare_set(WORKERS, "", str(workers)))) != workers:
        sizes = f"{local_size()} here and {agreed // cluster.nodes} on another node"
        raise ConfigError(f"every node must have the same number of workers, but BYTEPS_LOCAL_SIZE is {sizes}")
    _claim(store, rank, "check DMLC_WORKER_ID and BYTEPS_LOCAL_RANK")
    return RankInfo(
        rank,
        workers,
        cluster.servers,
        local_rank=local_rank or 0,
        local_size=local_size(),
        store=store,
        address=address,
        worker_id=cluster.node_rank(),
        has_scheduler=cluster.is_distributed,
    )


def locate_server(timeout: float) -> RankInfo | None:
    """Waits for a first worker, however long its script takes to start. Returns None if the job needs no server."""
    if SERVERS in os.environ:
        info = _from_launcher(timeout)
        return info if await_workers(info.store) else None
    if not (cluster := PsCluster.read()).is_distributed:
        return None
    store, address = open_store(cluster, timeout, is_server=False)
    if (number := store.add("phalanx/ps/servers", 1)) > cluster.servers:
        raise ConfigError(f"the job has all its servers already: DMLC_NUM_SERVER is {cluster.servers}")
    workers = await_workers(store)
    return RankInfo(workers + number - 1, workers, cluster.servers, store=store, address=address, has_scheduler=True)


def await_workers(store: Any) -> int:
    """Returns the number of workers, or 0 if one has ended before any came."""
    while not store.check([WORKERS]):
        if store.check([WORKER_ENDED]):
            return 0
        if store.check([FAILURE]):
            raise ClusterError(store.get(FAILURE).decode()).blaming()
        time.sleep(0.05)
    return int(store.get(WORKERS))


def report_exit(cluster: PsCluster, failure: str) -> None:
    """Reports a failure for workers that could not. Servers and the scheduler would otherwise wait for ever."""
    with suppress(ClusterError, RuntimeError):  # the scheduler has ended
        open_store(cluster, 0.5, is_server=False)[0].compare_set(FAILURE, "", failure)


def open_store(cluster: PsCluster, timeout: float, *, is_server: bool) -> tuple[Any, str]:
    address, port = cluster.endpoint()
    try:
        return (serve_store if is_server else connect_store)(address, port, cluster.name, timeout), address
    except OSError as error:
        cause = bind_error_reason(error)
        raise ConfigError(f"cannot listen on port {port}: {cause}; set another DMLC_PS_ROOT_PORT") from None
    except ClusterError as error:
        owner = "scheduler" if cluster.is_distributed else "first worker"
        raise ClusterError(f"could not reach the {owner}: {error}") from None


def _claim(store: Any, rank: int, remedy: str) -> None:
    if store.add(f"phalanx/ps/claims/{rank}", 1) > 1:
        raise ConfigError(f"the job has a worker of rank {rank} already; {remedy}")


def _is_of_process_group(cluster: PsCluster, local_rank: int | None) -> bool:
    """Returns whether the workers are the default process group's ranks, and not described by BytePS's variables.

    A launcher's single rank may spawn workers. They inherit its RANK and WORLD_SIZE, by which each would train alone.
    """
    ranks = int_from_env("WORLD_SIZE") if "RANK" in os.environ else None
    if ranks and (local_rank is None or (ranks > 1 and not cluster.is_distributed)):
        return True
    return not cluster.is_distributed and local_size() == 1


def _from_process_group(timeout: float) -> RankInfo:
    world = join_world(timeout)
    if world.size == 1 and (local_rank := int_from_env("BYTEPS_LOCAL_RANK")):
        raise ConfigError(f"BYTEPS_LOCAL_RANK is {local_rank} but BYTEPS_LOCAL_SIZE is 1; set it to the node's workers")
    return RankInfo(world.rank, world.size, 0, world.local_rank, world.local_size)


def _from_launcher(timeout: float) -> RankInfo:
    names = "RANK", "WORLD_SIZE", SERVERS, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
    rank, workers, servers, local_rank, workers_here, port = (int_from_env(name) or 0 for name in names)
    store = connect_store(address := os.environ["MASTER_ADDR"], port, None, timeout)
    if rank < workers:
        _claim(store, rank, "`phalanx run` starts the workers, so the script must not")
        store.set(WORKERS, str(workers))
    return RankInfo(rank, workers, servers, local_rank, workers_here, store, address)
