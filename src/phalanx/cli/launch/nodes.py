"""Turns torchrun's flags, and what Slurm knows, into this launcher's place in a job. A flag outranks Slurm."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from phalanx.cli.launch.flags import Flags
from phalanx.errors import ConfigError

if TYPE_CHECKING:
    from phalanx.distributed.slurm import SlurmStep

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}  # torchrun's
_TIMEOUTS = ("join_timeout", "timeout")
_IDLE_KEYS = ("close_timeout", "read_timeout", "heartbeat_timeout", "keep_alive_interval")


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    number: int | None = 0  # None: the host that has the address is first, and the others are numbered as they come
    address: str = "127.0.0.1"  # the first host's
    port: int = 0
    job: str = "a job of one host"
    timeout: float = 600
    may_be_first: bool = True
    local_address: str | None = None
    fewest: int | None = None  # with which the job may run, if not all
    last_call: float = 30  # how long that many wait for the rest


def is_slurm_task() -> bool:
    """Whether srun may have started this command several times. The full answer costs importing torch."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "").strip() not in ("", "1")


def count_ranks(nproc: str | None) -> int:
    if nproc in ("auto", "gpu", "cpu"):
        import torch

        cards = 0 if nproc == "cpu" else torch.cuda.device_count()
        if nproc == "gpu" and not cards:
            raise ConfigError("--nproc gpu: torch sees no CUDA device")
        return cards or usable_cores()
    if nproc is not None and not (nproc.isdecimal() and int(nproc)):
        raise ConfigError(f"--nproc should be a number from 1, or gpu, cpu or auto, not {nproc!r}")
    return int(nproc or 1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_hosts(flags: Flags, step: "SlurmStep | None") -> Nodes:
    backend = flags.rdzv_backend or "static"
    if backend not in _DEFAULT_PORTS:
        raise ConfigError(f"--rdzv-backend should be static or c10d, not {backend!r}")
    fewest, count = _counts(flags.nnodes or str(len(step.tasks_by_host) if step and not flags.standalone else 1))
    if flags.standalone and count > 1:
        raise ConfigError(f"--standalone is for one host, and --nnodes is {count}")
    timeout, last_call, is_first = _read_conf(flags.rdzv_conf or "")
    address, port = _split(flags.rdzv_endpoint) if flags.rdzv_endpoint else (flags.master_addr, None)
    port = flags.master_port if port is None else port
    number = flags.node_rank if backend == "static" else 0 if is_first else None  # as torchrun, which ignores it
    if number is not None and number >= count:
        raise ConfigError(f"--node-rank {number} needs --nnodes above it, and that is {count}; hosts count from 0")
    if count == 1:
        return Nodes(port=port or 0)
    job = "a job" if flags.rdzv_id is None else f"job {flags.rdzv_id!r}"
    if step and count == len(step.tasks_by_host):
        job = step.name if flags.rdzv_id is None else job
        if address is None and number is None:
            number = step.host
        address, port = address or step.address, port or step.port
    if not address:
        raise ConfigError(f"--nnodes {count} needs the first host's address: give --master-addr or --rdzv-endpoint")
    if port == 0:
        raise ConfigError(f"--nnodes {count} needs a port that every host knows, and 0 is any free one")
    port = port or _DEFAULT_PORTS[backend]
    job = f"{job} of {count} hosts"
    return Nodes(count, number, address, port, job, timeout, is_first is not False, flags.local_addr, fewest, last_call)


def _counts(nnodes: str) -> tuple[int | None, int]:
    """The fewest hosts, if that is not all, and all."""
    found = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", nnodes)
    if not found or (fewest := int(found[1])) > (count := int(found[2] or found[1])):
        raise ConfigError(f"--nnodes should be a number from 1, or FEWEST:ALL, not {nnodes!r}")
    return fewest if fewest < count else None, count


def _split(endpoint: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::(\d+))?", endpoint.strip())
    if not found or int(found[3] or 0) >= 2**16:
        raise ConfigError(f"--rdzv-endpoint should be HOST or HOST:PORT, not {endpoint!r}")
    return found[1] or found[2], int(found[3]) if found[3] else None


def _read_conf(text: str) -> tuple[float, float, bool | None]:
    """The seconds to wait for enough hosts and for the rest, and whether this one is said to be the first."""
    timeout, last_call, is_first = Nodes.timeout, Nodes.last_call, None
    for entry in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in entry.partition("="))
        is_time = re.fullmatch(r"\d*\.?\d+", value) and float(value)
        if key in _TIMEOUTS and is_time:
            timeout = float(value)
        elif key == "last_call_timeout" and is_time:
            last_call = float(value)
        elif key == "is_host" and value.lower() in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
            is_first = value.lower()[0] in "1ty"
        elif key not in _IDLE_KEYS:
            known = "join_timeout=SECONDS, last_call_timeout=SECONDS and is_host=true|false"
            raise ConfigError(f"--rdzv-conf takes {known}, not {entry!r}")
    return timeout, last_call, is_first
