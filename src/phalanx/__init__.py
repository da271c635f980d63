"""Phalanx trains an unmodified PyTorch model on many processes. Only the names in `__all__` are public."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from phalanx.errors import ClusterError, ConfigError, DataError, Error, UsageError

if TYPE_CHECKING:
    from phalanx.config import Config
    from phalanx.engine import Engine
    from phalanx.model.results import EvalResult, Loss, StepResult
    from phalanx.parallel.pipeline.partition.split_points import pipe_split

__all__ = [
    "ClusterError",
    "Config",
    "ConfigError",
    "DataError",
    "Engine",
    "Error",
    "EvalResult",
    "Loss",
    "StepResult",
    "UsageError",
    "pipe_split",
]

# Loaded on first use, so that `phalanx --help` imports no torch.
_HOMES = {
    "Config": "config",
    "Engine": "engine",
    "EvalResult": "model.results",
    "Loss": "model.results",
    "StepResult": "model.results",
    "pipe_split": "parallel.pipeline.partition.split_points",
}

if "PHALANX_LAUNCHER" in os.environ:  # which must hear of a bad config, even if no engine is ever built
    import_module("phalanx.record.exits").watch_exits()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
    return getattr(import_module(f"phalanx.{_HOMES[name]}"), name)
