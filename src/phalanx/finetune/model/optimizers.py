"""A job's optimizer."""

from typing import Any

import torch
from torch import nn

from phalanx.errors import ConfigError
from phalanx.finetune.model.optimizer_config import OptimizerConfig
from phalanx.optim.lamb import Lamb
from phalanx.optim.muon_adamw import MuonWithAdamW, hidden_matrices

_CLASSES: dict[str, Any] = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_CLASSES |= {"lamb": Lamb, "adafactor": torch.optim.Adafactor}


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    options = config.model_dump(exclude={"name", "decay_norms_and_biases", "muon_lr"}, exclude_none=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    spared = set() if config.decay_norms_and_biases else _norms_and_biases(model)
    if config.name != "muon":
        return _CLASSES[config.name](_by_decay(trained, spared, {}), **options)
    if not (hidden := hidden_matrices(model) - spared):
        raise ConfigError("optimizer.name: muon finds no hidden matrix among the trained weights; use adamw")
    for_muon = {key: value for key, value in options.items() if key not in ("betas", "eps")}
    for_muon["lr"] = config.muon_lr or config.lr
    for_adamw = {key: value for key, value in options.items() if key not in ("momentum", "adjust_lr_fn")}
    groups = [{"params": [parameter for parameter in trained if parameter in hidden], "use_muon": True, **for_muon}]
    groups += _by_decay([parameter for parameter in trained if parameter not in hidden], spared, for_adamw)
    return MuonWithAdamW(groups, config.lr)


def _by_decay(
    parameters: list[nn.Parameter], spared: set[nn.Parameter], settings: dict[str, Any]
) -> list[dict[str, Any]]:
    """Returns a group of the parameters that decay and a group of the `spared` ones, unless it would be empty."""
    groups = [
        {**settings, "params": [parameter for parameter in parameters if parameter not in spared]},
        {**settings, "params": [parameter for parameter in parameters if parameter in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() < 2 or name.endswith("bias") or "Norm" in type(module).__name__
    }
