"""Reads the environment variables that describe a job: BytePS's, and one of our own."""

import math
import os
from dataclasses import dataclass

import torch

from phalanx.config.sections import int_from_env
from phalanx.errors import ConfigError

TIMEOUT = "PHALANX_PS_TIMEOUT"
_PART_BYTES = 4_096_000  # as in BytePS
_SUPPORTED = {
    *(f"DMLC_{name}" for name in ("ROLE", "NUM_WORKER", "NUM_SERVER", "WORKER_ID", "PS_ROOT_URI", "PS_ROOT_PORT")),
    *(f"BYTEPS_{name}" for name in ("LOCAL_RANK", "LOCAL_SIZE", "GLOBAL_RANK", "FORCE_DISTRIBUTED")),
    *("BYTEPS_PARTITION_BYTES", "BYTEPS_SCHEDULING_CREDIT", "BYTEPS_ENABLE_ASYNC", "DMLC_INTERFACE"),
}


@dataclass(frozen=True)
class PsSettings:
    part_bytes: int
    credit: float | None  # in bytes
    timeout: float

    @classmethod
    def read(cls) -> "PsSettings":
        if int_from_env("BYTEPS_ENABLE_ASYNC"):
            raise ConfigError("BYTEPS_ENABLE_ASYNC: asynchronous training is not supported; unset it")
        part_bytes = _at_least_one("BYTEPS_PARTITION_BYTES", _PART_BYTES)
        parts = int_from_env("BYTEPS_SCHEDULING_CREDIT")
        credit = None if parts is None else (parts or math.inf) * part_bytes
        return cls(part_bytes, credit, _at_least_one(TIMEOUT, 600))


@dataclass(frozen=True)
class PsCluster:
    """A job as BytePS's variables describe it."""

    nodes: int  # with workers
    servers: int
    is_distributed: bool  # whether it has a scheduler

    @classmethod
    def read(cls) -> "PsCluster":
        nodes = _at_least_one("DMLC_NUM_WORKER", 1)
        if nodes == 1 and not int_from_env("BYTEPS_FORCE_DISTRIBUTED"):
            return cls(1, 0, is_distributed=False)
        return cls(nodes, _required("DMLC_NUM_SERVER"), is_distributed=True)

    @property
    def name(self) -> str:
        return f"a job with DMLC_NUM_WORKER={self.nodes} and DMLC_NUM_SERVER={self.servers}"

    def endpoint(self) -> tuple[str, int]:
        """Returns the store's address and port. Without a scheduler, the first worker serves it."""
        address = os.environ.get("DMLC_PS_ROOT_URI", "").strip() if self.is_distributed else "127.0.0.1"
        if not address:
            raise ConfigError("the environment variable DMLC_PS_ROOT_URI is missing: it is the scheduler's address")
        if not 0 < (port := _required("DMLC_PS_ROOT_PORT")) < 2**16:
            raise ConfigError(f"DMLC_PS_ROOT_PORT is {port}, which is not a port")
        return address, port

    def node_rank(self) -> int:
        node = _required("DMLC_WORKER_ID") if self.nodes > 1 else int_from_env("DMLC_WORKER_ID") or 0
        return _below(node, "DMLC_WORKER_ID", self.nodes, "DMLC_NUM_WORKER")

    def rank_and_size(self, local_rank: int, local_size: int) -> tuple[int, int]:
        """Returns a worker's rank, and the number of workers."""
        _below(local_rank, "BYTEPS_LOCAL_RANK", local_size, "BYTEPS_LOCAL_SIZE")
        size, forced = self.nodes * local_size, int_from_env("BYTEPS_GLOBAL_RANK")
        rank = self.node_rank() * local_size + local_rank if forced is None else forced
        return _below(rank, "BYTEPS_GLOBAL_RANK", size, "the number of workers"), size


def local_size() -> int:
    return _at_least_one("BYTEPS_LOCAL_SIZE", 1)


def workers_to_start() -> int:
    """Returns the number of GPUs in NVIDIA_VISIBLE_DEVICES, as BytePS does, or else BYTEPS_LOCAL_SIZE."""
    gpus = os.environ.get("NVIDIA_VISIBLE_DEVICES", "").strip()
    if gpus in ("", "all", "none", "void"):
        return _at_least_one("BYTEPS_LOCAL_SIZE", (gpus == "all" and torch.cuda.device_count()) or 1)
    return len(gpus.strip(",").split(","))


def ignored_variables() -> str | None:
    """Returns a warning about the BytePS variables that are set and have no effect."""
    names = sorted(name for name in os.environ.keys() - _SUPPORTED if name.startswith(("DMLC_", "BYTEPS_", "PS_VERB")))
    return f"these variables have no effect in Phalanx: {', '.join(names)}" if names else None


def _required(name: str) -> int:
    if (number := int_from_env(name)) is None:
        raise ConfigError(f"the environment variable {name} is missing")
    return number


def _at_least_one(name: str, default: int) -> int:
    if (number := int_from_env(name)) == 0:
        raise ConfigError(f"the environment variable {name} should be 1 or more, not 0")
    return number or default


def _below(number: int, name: str, limit: int, limit_name: str) -> int:
    if number >= limit:
        raise ConfigError(f"{name} is {number} but {limit_name} is {limit}; ranks and nodes count from 0")
    return number
