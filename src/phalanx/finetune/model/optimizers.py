"""A job's optimizer."""

from typing import Any

import torch
from torch import nn

from phalanx.finetune.config import OptimizerConfig

_CLASSES: dict[str, Any] = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    options = config.model_dump(exclude={"name"}, exclude_none=True)
    return _CLASSES[config.name]([p for p in model.parameters() if p.requires_grad], **options)
