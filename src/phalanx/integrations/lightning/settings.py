"""Joins the Trainer's arguments with the engine's config, and refuses by name what cannot be right."""

import inspect
import os

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden

from phalanx.config import Config
from phalanx.errors import ConfigError, UsageError
from phalanx.record.folders import RUN_DIR, TRAINER_FOLDER

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def check_config(config: Config) -> None:
    if config.pipeline.size > 1:
        raise ConfigError(
            "pipeline.size: Lightning runs training_step whole and one batch at a time, so no stage could work ahead "
            "of another; use zero.stage 3 or tensor.size, or give the model and its loss to phalanx.Engine"
        )
    if config.micro_batch_size is not None:
        raise ConfigError(
            "micro_batch_size: under Lightning, set the DataLoader's batch_size and Trainer(accumulate_grad_batches)"
        )


def check_trainer(trainer: Trainer, config: Config) -> None:
    module, limit = trainer.lightning_module, trainer.gradient_clip_val
    for name in _STEPS:
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            raise UsageError(
                f"{name}(dataloader_iter) is not supported, since ranks could fetch unevenly; take a batch"
            )
    if type(trainer.strategy.checkpoint_io) is not TorchCheckpointIO:
        name = type(trainer.strategy.checkpoint_io).__name__
        raise UsageError(f"the plugin {name} cannot write the engine's shards; remove it")
    if trainer.training:
        _check_training(module)
        for callback in trainer.callbacks if config.zero.stage == 3 else ():  # type: ignore[attr-defined]
            if isinstance(callback, StochasticWeightAveraging | WeightAveraging):  # else it fails when training ends
                raise ConfigError(
                    f"{type(callback).__name__} writes its average into the parameters, which needs zero.stage 2 or "
                    "lower"
                )
        if limit and config.clip_grad_norm not in (None, limit):
            raise ConfigError(
                f"Trainer(gradient_clip_val={limit}) conflicts with clip_grad_norm: {config.clip_grad_norm}; set one"
            )
        if limit and trainer.gradient_clip_algorithm == "value":
            refuse_clipping_by_value()


def refuse_clipping_by_value() -> None:
    raise ConfigError('gradient_clip_algorithm="value" is not supported, since the engine clips by norm; use "norm"')


def _check_training(module: LightningModule) -> None:
    if not module.automatic_optimization:
        raise UsageError(
            "automatic_optimization=False is not supported, since the engine must see a step's loss before its "
            "backward pass; return the loss from training_step, or write the loop with phalanx.Engine"
        )
    if is_overridden("backward", module):
        raise UsageError(f"{type(module).__name__}.backward would never run, since the engine does that; remove it")


def for_run(config: Config, trainer: Trainer, device: torch.device, precision: str) -> Config:
    """Returns the config with what the Trainer decides. Records go beside its logs, unless a launcher has a place."""
    if device.type not in ("cpu", "cuda"):
        raise ConfigError(f"the engine runs on cpu and cuda, and the Trainer's accelerator is {device.type}")
    if config.device not in ("auto", device.type, str(device)):
        raise ConfigError(f"device: {config.device} conflicts with the Trainer's device {device}; remove it")
    root = "." if "://" in trainer.default_root_dir else trainer.default_root_dir
    run_dir = config.run_dir or os.environ.get(RUN_DIR) or os.path.join(root, TRAINER_FOLDER)
    return config.model_copy(update={"device": str(device), "precision": precision, "run_dir": run_dir})
