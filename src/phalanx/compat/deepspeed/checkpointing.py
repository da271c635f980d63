"""`deepspeed.checkpointing`: activation checkpointing, which is torch's own."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from phalanx.errors import UsageError

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint"]


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any = None, *arguments: Any, **options: Any) -> None:
    """The options say only where activations are kept, so they have no effect."""
    if mpu_ is not None:
        raise UsageError("mpu is not supported; phalanx.Engine splits an unmodified model itself")


def is_configured() -> bool:
    return True
