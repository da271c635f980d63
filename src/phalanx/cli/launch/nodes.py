"""Works out a job's nodes, and this one's rank, from torchrun's flags and Slurm's variables. Flags win."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from phalanx.cli.launch.flags import Flags
from phalanx.errors import ConfigError
from phalanx.runtime.cores import usable_cores

if TYPE_CHECKING:
    from phalanx.distributed.slurm import SlurmStep

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}  # torchrun's
_TIMEOUT_KEYS = ("join_timeout", "timeout")
_IGNORED_KEYS = ("close_timeout", "read_timeout", "heartbeat_timeout", "keep_alive_interval")


@dataclass(frozen=True)
class Nodes:
    """A job's nodes, as one launcher knows them before the rendezvous."""

    count: int = 1
    rank: int | None = 0  # None: the node that has the address is 0, and the others are numbered as they come
    address: str = "127.0.0.1"  # the first node's
    port: int = 0
    job: str = "a job of one node"
    timeout: float = 600
    may_be_first: bool = True
    local_address: str | None = None
    min_count: int | None = None  # the fewest nodes with which the job may run, if that is not all
    last_call: float = 30  # the seconds for which that many wait for the rest


def is_slurm_task() -> bool:
    """Returns whether srun may have started this command several times. An exact answer would import torch."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "").strip() not in ("", "1")


def count_ranks(nproc: str | None) -> int:
    if nproc in ("auto", "gpu", "cpu"):
        import torch

        gpus = 0 if nproc == "cpu" else torch.cuda.device_count()
        if nproc == "gpu" and not gpus:
            raise ConfigError("--nproc gpu: torch sees no CUDA device")
        return gpus or usable_cores()
    if nproc is not None and not (nproc.isdecimal() and int(nproc)):
        raise ConfigError(f"--nproc should be a number from 1, or gpu, cpu or auto, not {nproc!r}")
    return int(nproc or 1)


def find_nodes(flags: Flags, step: "SlurmStep | None") -> Nodes:
    backend = flags.rdzv_backend or "static"
    if backend not in _DEFAULT_PORTS:
        raise ConfigError(f"--rdzv-backend should be static or c10d, not {backend!r}")
    default_count = len(step.tasks_per_node) if step and not flags.standalone else 1
    fewest, count = _parse_nnodes(flags.nnodes or str(default_count))
    if flags.standalone and count > 1:
        raise ConfigError(f"--standalone is for one node, and --nnodes is {count}")
    timeout, last_call, is_first = _parse_conf(flags.rdzv_conf or "")
    address, port = _parse_endpoint(flags.rdzv_endpoint) if flags.rdzv_endpoint else (flags.master_addr, None)
    port = flags.master_port if port is None else port
    rank = flags.node_rank
    if backend == "c10d":  # torchrun too ignores --node-rank then
        rank = 0 if is_first else None
    if rank is not None and rank >= count:
        raise ConfigError(f"--node-rank {rank} needs --nnodes above it, and that is {count}; nodes count from 0")
    if count == 1:
        return Nodes(port=port or 0)
    job = "a job" if flags.rdzv_id is None else f"job {flags.rdzv_id!r}"
    if step and count == len(step.tasks_per_node):
        job = step.name if flags.rdzv_id is None else job
        if address is None and rank is None:
            rank = step.node_rank
        address, port = address or step.address, port or step.port
    if not address:
        raise ConfigError(f"--nnodes {count} needs the first node's address: give --master-addr or --rdzv-endpoint")
    if port == 0:
        raise ConfigError(f"--nnodes {count} needs a port that every node knows, and 0 is any free one")
    return Nodes(
        count=count,
        rank=rank,
        address=address,
        port=port or _DEFAULT_PORTS[backend],
        job=f"{job} of {count} nodes",
        timeout=timeout,
        may_be_first=is_first is not False,
        local_address=flags.local_addr,
        min_count=fewest,
        last_call=last_call,
    )


def _parse_nnodes(nnodes: str) -> tuple[int | None, int]:
    """Returns the minimum (None unless it is lower) and the maximum number of nodes."""
    found = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", nnodes)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ConfigError(f"--nnodes should be a number from 1, or FEWEST:ALL, not {nnodes!r}")
    fewest, count = int(found[1]), int(found[2] or found[1])
    return fewest if fewest < count else None, count


def _parse_endpoint(endpoint: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]+))(?::(\d+))?", endpoint.strip())
    if not found or int(found[3] or 0) >= 2**16:
        raise ConfigError(f"--rdzv-endpoint should be HOST or HOST:PORT, not {endpoint!r}")
    return found[1] or found[2], int(found[3]) if found[3] else None


def _parse_conf(text: str) -> tuple[float, float, bool | None]:
    """Returns the values of join_timeout, last_call_timeout and is_host in --rdzv-conf."""
    timeout, last_call, is_first = Nodes.timeout, Nodes.last_call, None
    for entry in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in entry.partition("="))
        is_time = re.fullmatch(r"\d*\.?\d+", value) and float(value)
        if key in _TIMEOUT_KEYS and is_time:
            timeout = float(value)
        elif key == "last_call_timeout" and is_time:
            last_call = float(value)
        elif key == "is_host" and value.lower() in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
            is_first = value.lower()[0] in "1ty"
        elif key not in _IGNORED_KEYS:
            known = "join_timeout=SECONDS, last_call_timeout=SECONDS and is_host=true|false"
            raise ConfigError(f"--rdzv-conf takes {known}, not {entry!r}")
    return timeout, last_call, is_first
