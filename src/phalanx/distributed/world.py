"""Finds the job's processes. Invariant: a process that was started as one of several never trains alone."""

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist

from phalanx.config.sections import int_from_env
from phalanx.distributed import network, shutdown
from phalanx.distributed.group import cause_of
from phalanx.distributed.slurm import SlurmStep, current_step
from phalanx.distributed.store import bind_error_reason, connect_store, serve_store
from phalanx.distributed.store_scope import StoreScope
from phalanx.errors import ClusterError, ConfigError
from phalanx.runtime.mpi import MpiTask, current_mpi_task
from phalanx.runtime.open_files import require_open_files


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    fake: bool = False  # a dry run: the other ranks do not exist


def join_world(timeout: float) -> World:
    """Joins the default process group, starts one from a launcher's variables, or is alone. Idempotent."""
    if not dist.is_initialized():
        size = int_from_env("WORLD_SIZE")
        is_described = size is not None and int_from_env("RANK") is not None
        if not is_described and (task := current_mpi_task()):
            _start_under_mpi(task, timeout)
        elif not is_described and (step := current_step()):
            _start_under_slurm(step, timeout)
        elif size is None or size == 1:
            _require_one_node(is_described)
            return World(0, 1, int_from_env("LOCAL_RANK") or 0, 1)
        else:
            require_open_files(size)
            _start_as_rank(size, timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    if dist.get_backend() == "fake":
        return World(rank, size, 0, 1, fake=True)
    shutdown.prepare_exit()
    local_rank, local_size = int_from_env("LOCAL_RANK"), int_from_env("LOCAL_WORLD_SIZE")
    if local_size is None and (task := current_mpi_task()) and (task.rank, task.size) == (rank, size):
        local_rank, local_size = task.local_rank if local_rank is None else local_rank, task.local_size
    elif local_size is None and int_from_env("SLURM_STEP_NUM_TASKS") == size and (step := current_step()):
        local_rank, local_size = (
            step.local_rank if local_rank is None else local_rank,
            step.tasks_per_node[step.node_rank],
        )
    if local_rank is None or local_size is None:
        try:
            hosts = StoreScope("world", timeout).share("host", node_identity(), range(size))
        except (ClusterError, RuntimeError) as error:
            raise ClusterError(f"rank {rank} could not join the job: {error}").like(error) from error
        local_size = hosts.count(hosts[rank])
        if local_rank is None:
            local_rank = hosts[:rank].count(hosts[rank])
    if local_size == size:
        _keep_gloo_on_loopback()
    return World(rank, size, local_rank, local_size)


def join_with_a_group(timeout: float) -> World:
    """Joins the world, and starts a default process group even for a script that is alone."""
    world = join_world(timeout)
    if not dist.is_initialized():
        _keep_gloo_on_loopback()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        shutdown.end_default_group_at_exit()
    return world


def node_identity() -> str:
    """Returns a value that is equal for processes with one kernel and one loopback interface. Hostnames may repeat."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _require_one_node(is_described: bool) -> None:
    """Refuses torchrun's options for several nodes, as Kubeflow sets them, where no launcher has read them."""
    nodes = os.environ.get("PET_NNODES", "").strip()
    if not is_described and (fewest := nodes.partition(":")[0]).isdecimal() and int(fewest) > 1:
        raise ConfigError(
            f"PET_NNODES is {nodes}, but no launcher started this process, so each node would train alone; start the "
            "script with `phalanx run` or torchrun, or unset PET_NNODES"
        )


def _start_under_slurm(step: SlurmStep, timeout: float) -> None:
    local_size = step.tasks_per_node[step.node_rank]
    _limit_threads(int_from_env("SLURM_CPUS_PER_TASK") or (int_from_env("SLURM_CPUS_ON_NODE") or 0) // local_size)
    _start_as_task(step, timeout, serves=step.node_rank == step.local_rank == 0)


def _start_under_mpi(task: MpiTask, timeout: float) -> None:
    _limit_threads(max((os.cpu_count() or 1) // (task.local_size or 1), 1))
    try:
        _start_as_task(task, timeout, serves=task.rank == 0)
    except ClusterError as error:
        if task.local_size is not None or os.environ.get("MASTER_ADDR"):
            raise
        raise ClusterError(f"{error}; on several nodes, set MASTER_ADDR to rank 0's node").like(error) from error


def _limit_threads(cores: int) -> None:
    """Divides the cores among a node's tasks. Unless their launcher binds them, each would use every core."""
    if cores and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(cores, torch.get_num_threads()))


def _start_as_task(task: SlurmStep | MpiTask, timeout: float, *, serves: bool) -> None:
    address, port = task.address, task.port
    with _joining(task.rank, address, port):
        try:
            store = (serve_store if serves else connect_store)(address, port, task.name, timeout)
        except OSError as error:
            raise ClusterError(f"{bind_error_reason(error)}; export another MASTER_PORT") from error
        # Not every MPI launcher names its jobs, so the store's name may not tell two of them apart.
        if isinstance(task, MpiTask) and store.add(f"phalanx/claims/{task.rank}", 1) > 1:
            raise ClusterError(f"the job there has a rank {task.rank} already; export another MASTER_PORT")
        _start_group(store, task.rank, task.size, address, timeout)


def _start_as_rank(size: int, timeout: float) -> None:
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(f"WORLD_SIZE is {size} but there is no {', '.join(missing)}; use `phalanx run` or torchrun")
    rank, address = int_from_env("RANK") or 0, os.environ["MASTER_ADDR"]
    if rank >= size:
        raise ConfigError(f"RANK is {rank} but WORLD_SIZE is {size}")
    if (port := int_from_env("MASTER_PORT") or 0) >= 2**16:
        raise ConfigError(f"MASTER_PORT should be below 65536, not {port}")
    if int_from_env("LOCAL_WORLD_SIZE") == size:
        _keep_gloo_on_loopback()
    with _joining(rank, address, port):
        if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _serve_or_share(address, port, timeout)
        else:
            store = connect_store(address, port, None, timeout)
        _start_group(store, rank, size, address, timeout)


def _serve_or_share(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Starts or joins the store. Torch's own `env://` would listen on every interface."""
    try:
        return serve_store(address, port, "a job that RANK and WORLD_SIZE describe", timeout)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise ClusterError(f"{bind_error_reason(error)}; export another MASTER_PORT") from error
    # Torch shares a store that this process already serves on the port, and fails if another process has it.
    return dist.TCPStore(address, port, is_master=True, timeout=timedelta(seconds=timeout), multi_tenant=True)


@contextmanager
def _joining(rank: int, address: str, port: int | None) -> Iterator[None]:
    try:
        yield
    except (ClusterError, RuntimeError) as error:
        message = f"rank {rank} could not join the job at {address}:{port}: {cause_of(error)}"
        raise ClusterError(message).like(error) from error


def _start_group(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> None:
    store.set_timeout(limit := timedelta(seconds=timeout))
    await_all_ranks(scope := StoreScope("start", timeout, store, rank), size, address)
    dist.init_process_group("gloo", timeout=limit, store=scope.child("group").store, rank=rank, world_size=size)
    shutdown.end_default_group_at_exit()


def await_all_ranks(scope: StoreScope, size: int, address: str) -> tuple[str, ...]:
    """Returns each rank's node. It names the ranks that are missing, and shows Gloo the way to the others."""
    answer = [node_identity(), network.resolve(address)]
    hosts, addresses = zip(*scope.share("here", answer, range(size)), strict=True)
    if len(set(hosts)) == 1:
        _keep_gloo_on_loopback()
    # The first node may know itself only as loopback, but the others have its real address.
    elif not network.has_public_name() and (interface := network.interface_towards(chain(answer[1], *addresses))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return hosts


def _keep_gloo_on_loopback() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
