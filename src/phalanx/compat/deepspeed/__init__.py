"""Stands in for the `deepspeed` module in a training script. Only the names in `__all__` are public."""

import math
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from torch import nn
from torch.optim import Optimizer

from phalanx.compat.deepspeed import accelerator, checkpointing, comm, ops, runtime, utils, zero
from phalanx.compat.deepspeed.accelerator import get_accelerator
from phalanx.compat.deepspeed.comm import init_distributed
from phalanx.compat.deepspeed.engine import DeepSpeedEngine
from phalanx.compat.deepspeed.optimizers import make_optimizer, make_scheduler
from phalanx.compat.deepspeed.utils import log_dist
from phalanx.compat.deepspeed_config import ScriptSettings, read_json, translate
from phalanx.config import Config
from phalanx.distributed.world import join_with_a_group
from phalanx.engine import Engine
from phalanx.errors import ConfigError, UsageError, warn

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "ops",
    "runtime",
    "utils",
    "zero",
]
__version__ = "0.20.3"  # of the DeepSpeed whose rules these are

_SPLITS_BY_ITSELF = "phalanx.Engine splits an unmodified model itself, as docs/reference/pipelines.md shows"
_INSTEAD = {
    **dict.fromkeys(("pipe", "PipelineModule", "PipelineEngine"), _SPLITS_BY_ITSELF),
    "moe": "use a model with experts of its own, such as those of transformers",
    "init_inference": "call initialize without an optimizer, or export the model and serve it elsewhere",
    "DeepSpeedTransformerLayer": "use torch's or transformers' layers, which the engine fuses",
    "OnDevice": "use zero.Init",
}

ConfigSource = Mapping[str, Any] | str | PathLike[str]


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="Has no effect.")
    parser.add_argument("--deepspeed_config", metavar="FILE", help="DeepSpeed's JSON.")
    return parser


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, Any, Any]:
    """Returns the engine, the optimizer, a loader of `training_data`, and the scheduler."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"initialize needs model=, a torch.nn.Module, not {type(model).__name__}")
    if mpu or mesh_param:
        raise UsageError("mpu and mesh_param are not supported; phalanx.Engine splits an unmodified model itself")
    world = join_with_a_group(Config().timeout)
    settings = _settings([config, config_params, getattr(args, "deepspeed_config", None)], world.size, args)
    remarks = list(settings.remarks)
    for name, own, choice in [
        ("optimizer", optimizer, settings.optimizer),
        ("scheduler", lr_scheduler, settings.scheduler),
    ]:
        if own and choice:
            remarks.append(f"the script's {name} takes the place of the config's, as in DeepSpeed")
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    if callable(optimizer):
        optimizer = optimizer(parameters)
    elif not optimizer and settings.optimizer:
        optimizer = make_optimizer(settings.optimizer, parameters, model)
    if optimizer and callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif optimizer and not lr_scheduler and settings.scheduler:
        lr_scheduler = make_scheduler(settings.scheduler, optimizer)
    inner = Engine(model, optimizer, settings.engine, scheduler=lr_scheduler)
    engine = DeepSpeedEngine(inner, optimizer, lr_scheduler, settings, world)
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if hasattr(args, "local_rank"):
        args.local_rank = world.local_rank
    if inner.is_main:
        for remark in remarks:
            warn(f"DeepSpeed config: {remark}")
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def _settings(sources: list[ConfigSource | None], ranks: int, args: Any) -> ScriptSettings:
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise ConfigError(f"initialize needs one of config, config_params and args.deepspeed_config, not {len(given)}")
    numbers = (item for item in getattr(args, "__dict__", {}).items() if isinstance(item[1], int | float))
    arguments: dict[str, Any] = {name: value for name, value in numbers if value >= 0}  # -1 is the Trainer's "none"
    if arguments.keys() & {"adam_beta1", "adam_beta2"}:
        arguments["adam_betas"] = arguments.get("adam_beta1", 0.9), arguments.get("adam_beta2", 0.999)
    if warmup := arguments.get("warmup_steps") or arguments.get("warmup_ratio"):
        arguments["warmup_steps"] = warmup  # without max_steps, a ratio is left for the scheduler to refuse
        if warmup < 1 and "max_steps" in arguments:
            arguments["warmup_steps"] = math.ceil(warmup * arguments["max_steps"])
    return translate(given[0] if isinstance(given[0], Mapping) else read_json(given[0]), ranks, arguments)


def __getattr__(name: str) -> Any:
    if name in _INSTEAD:
        raise UsageError(f"deepspeed.{name} is not supported; {_INSTEAD[name]}")
    raise AttributeError(f"Phalanx has no stand-in for deepspeed.{name}; docs/reference/deepspeed.md lists them")
