"""Tells a library that can start ranks by itself whether it has to."""

import os

import torch.distributed as dist

from phalanx.distributed.slurm import current_step
from phalanx.runtime.mpi import current_mpi_task


def was_launched() -> bool:
    """Whether `join_world` would find the job's ranks."""
    is_described = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return dist.is_initialized() or is_described or bool(current_mpi_task() or current_step())


def is_whole_world(group: object) -> bool:
    """Whether a script's `group` argument means all ranks."""
    return group is None or group is dist.group.WORLD
