"""Activation checkpointing: each block keeps only its inputs, and runs again in backward.

Running twice must change nothing, so a second run neither moves running statistics nor fills a cache.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from phalanx.blocks import find_blocks
from phalanx.errors import UsageError
from phalanx.huggingface import is_hugging_face
from phalanx.patching import wrap_method


def recompute_blocks(model: nn.Module, undo: ExitStack) -> None:
    listless = [child for child in model.children() if next(child.parameters(), None) is not None]
    for block in find_blocks(model) or listless or [model]:
        wrap_method(block, "forward", partial(_checkpointed, block), undo)
    for module in model.modules():
        if is_hugging_face(module, "PreTrainedModel") and hasattr(module.config, "use_cache"):
            wrap_method(module, "forward", partial(_without_cache, module.config), undo)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if any(is_hugging_face(value, "Cache") for value in (*args, *kwargs.values())):
        raise UsageError("activation checkpointing would fill the key-value cache twice; pass use_cache=False")
    # The keywords travel as one argument, so that none is taken for an option of `checkpoint`.
    return checkpoint(
        lambda keywords, *positional: forward(*positional, **keywords),
        kwargs,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _ScratchStatistics(block)),
    )


def _without_cache(config: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    default = config.use_cache
    config.use_cache = default and not torch.is_grad_enabled()
    try:
        return forward(*args, **kwargs)
    finally:
        config.use_cache = default


class _ScratchStatistics(ExitStack):
    """Lends a block copies of its running statistics. It is entered once for each backward pass over the block."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block = block

    def __enter__(self) -> Self:
        for module in self._block.modules():
            if getattr(module, "track_running_stats", False):
                for name, buffer in module.named_buffers(recurse=False):
                    self.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        return self
