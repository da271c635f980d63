"""Activation (gradient) checkpointing: each block keeps only its inputs, and runs again in backward.

Running twice must change nothing, so a second run neither changes a buffer nor fills a cache.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, jit, nn
from torch.utils.checkpoint import checkpoint

from phalanx.errors import UsageError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import passes_cache
from phalanx.model.patching import Order, wrap_method

_BufferKey = tuple[nn.Module, str]


def recomputers(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Returns each block's wrapper, which takes its `forward` and its arguments."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    return {block: partial(_checkpointed, block, {}) for block in find_blocks(model) or children or [model]}


def recompute_blocks(model: nn.Module, undo: ExitStack) -> None:
    for block, recomputer in recomputers(model).items():
        wrap_method(block, "forward", recomputer, undo, Order.RECOMPUTE, role="optional")


def _checkpointed(
    block: nn.Module, mutable: dict[bool, list[_BufferKey]], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block under `checkpoint`.

    `mutable` lists the buffers that change, in train and in eval mode. The first call finds them, so constant buffers
    are copied only once.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if passes_cache(args, kwargs):
        raise UsageError("activation checkpointing would fill the key-value cache twice; pass use_cache=False")
    if (keys := mutable.get(block.training)) is None:
        keys = [(module, name) for module in block.modules() for name, _ in module.named_buffers(recurse=False)]
    snapshot = {key: getattr(*key).clone() for key in keys}
    # The keywords travel as one argument, so that none is taken for an option of `checkpoint`.
    output = checkpoint(
        lambda keywords, *positional: forward(*positional, **keywords),
        kwargs,
        *args,
        use_reentrant=False,
        early_stop=not any(isinstance(m, jit.ScriptModule) for m in block.modules()),  # it cannot be interrupted
        context_fn=lambda: (nullcontext(), _RestoredBuffers(snapshot)),
    )
    if block.training not in mutable:
        mutable[block.training] = [key for key, before in snapshot.items() if _has_changed(key, before)]
    return output


def _has_changed(key: _BufferKey, before: Tensor) -> bool:
    module, name = key
    if getattr(module, "track_running_stats", False):
        return True
    return not torch.equal(before.to_dense(), getattr(module, name).to_dense())


class _RestoredBuffers(ExitStack):
    """Gives a block copies of its buffers as they were before the first run. It is entered once for each backward."""

    def __init__(self, snapshot: dict[_BufferKey, Tensor]) -> None:
        super().__init__()
        self._snapshot = snapshot

    def __enter__(self) -> Self:
        for (module, name), buffer in self._snapshot.items():
            self.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, buffer.clone())
        return self
