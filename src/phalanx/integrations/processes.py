"""Makes `TrainingArguments`, and the accelerate state behind them, see the engine's ranks and device."""

import os
from typing import Any

import torch

from phalanx.config import Config
from phalanx.distributed import join_world
from phalanx.errors import ConfigError
from phalanx.integrations.ranks import LoopRanks, loop_ranks


def _uses_cpu(config: Config, args: Any) -> bool:
    if args.use_cpu and config.device.startswith("cuda"):
        raise ConfigError(f"the training argument use_cpu is True, but the engine's config has device {config.device}")
    return bool(args.use_cpu) or config.device == "cpu" or not torch.cuda.is_available()


def _describe_ranks(config: Config) -> None:
    """Joins the job, and sets torchrun's variables, which srun and mpirun do not and accelerate needs."""
    world = join_world(config.timeout)
    if world.size > 1:
        numbers = {
            "RANK": world.rank,
            "WORLD_SIZE": world.size,
            "LOCAL_RANK": world.local_rank,
            "LOCAL_WORLD_SIZE": world.local_size,
        }
        for name, number in numbers.items():
            os.environ.setdefault(name, str(number))
        os.environ.setdefault("MASTER_ADDR", "localhost")  # it is required, but not used once the group exists


def prepare_arguments(config: Config, args: Any) -> None:
    """Runs before new arguments set their devices up. On GPUs under a launcher, accelerate starts NCCL."""
    args.use_cpu = _uses_cpu(config, args)
    if args.use_cpu or "LOCAL_RANK" not in os.environ:
        _describe_ranks(config)


def join_ranks(config: Config, args: Any) -> LoopRanks:
    """Sets the arguments' devices up again if need be: on the CPU, each rank would take itself for the only one."""
    _describe_ranks(config)
    ranks, on_cpu = loop_ranks(config.timeout), _uses_cpu(config, args)
    if args.world_size != ranks.size or on_cpu != (args.device.type == "cpu"):
        args.use_cpu, args.dataloader_pin_memory = on_cpu, args.dataloader_pin_memory and not on_cpu
        del args._setup_devices
        args.device  # noqa: B018
    if args.world_size != ranks.size:
        raise ConfigError(f"the job has {ranks.size} ranks, but accelerate has found {args.world_size}")
    return ranks
