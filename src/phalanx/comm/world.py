"""Finds the job's processes. Invariant: a process that was started as one of several never trains alone."""

import atexit
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from phalanx.comm.meeting import Meeting
from phalanx.errors import ClusterError, ConfigError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    fake: bool = False  # a dry run: the other ranks do not exist


def join_world(timeout: float) -> World:
    """Joins the default process group, starts one from torchrun's variables, or is alone. Idempotent."""
    if not dist.is_initialized():
        size = _number("WORLD_SIZE")
        if size is None:
            _refuse_slurm_tasks()
        if size is None or size == 1:
            return World(0, 1, _number("LOCAL_RANK") or 0, 1)
        _start_group(size, timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    if dist.get_backend() == "fake":
        return World(rank, size, 0, 1, fake=True)
    local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    if local_rank is None or local_size is None:
        try:
            hosts = Meeting("world", timeout).share("host", host_identity(), range(size))
        except (ClusterError, RuntimeError) as error:
            raise ClusterError(f"rank {rank} could not join the job: {error}") from error
        local_size = hosts.count(hosts[rank])
        if local_rank is None:
            local_rank = hosts[:rank].count(hosts[rank])
    if local_size == size:
        _keep_gloo_on_loopback()
    return World(rank, size, local_rank, local_size)


def host_identity() -> str:
    """Equal for processes with one kernel and one loopback interface; a host name alone may repeat."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"the environment variable {variable} should be a whole number, not {text!r}")
    return int(text) if text else None


def _refuse_slurm_tasks() -> None:
    # SLURM_NTASKS would be wrong: a batch script has it too, and is one process.
    tasks = _number("SLURM_STEP_NUM_TASKS") or 1
    if tasks > 1:
        raise ConfigError(
            f"srun started {tasks} tasks, and this version of Phalanx cannot join them; "
            "start one task a host, and in it `phalanx run` or torchrun"
        )


def _start_group(size: int, timeout: float) -> None:
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(f"WORLD_SIZE is {size} but there is no {', '.join(missing)}; use `phalanx run` or torchrun")
    rank = _number("RANK") or 0
    if rank >= size:
        raise ConfigError(f"RANK is {rank} but WORLD_SIZE is {size}")
    if _number("LOCAL_WORLD_SIZE") == size:
        _keep_gloo_on_loopback()
    try:
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise ClusterError(f"rank {rank} could not join the job at {address}: {error}") from error
    atexit.register(_leave, os.getpid())


def _keep_gloo_on_loopback() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def _leave(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized():  # a forked child has none of the group's threads
        with suppress(RuntimeError):
            dist.destroy_process_group()
