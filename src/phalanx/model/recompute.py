"""Activation checkpointing: each block keeps only its inputs, and runs again in backward.

Running twice must change nothing, so a second run neither moves a buffer nor fills a cache.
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

_Place = tuple[nn.Module, str]  # of a buffer


def recomputers(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """For each block, a function of its `forward` and its arguments."""
    listless = [child for child in model.children() if next(child.parameters(), None) is not None]
    return {block: partial(_checkpointed, block, {}) for block in find_blocks(model) or listless or [model]}


def recompute_blocks(model: nn.Module, undo: ExitStack) -> None:
    for block, recomputer in recomputers(model).items():
        wrap_method(block, "forward", recomputer, undo, Order.RECOMPUTE, role="optional")


def _checkpointed(
    block: nn.Module, moving: dict[bool, list[_Place]], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`moving` lists the buffers that change in each mode. The first call finds them, so constants are copied once."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if passes_cache(args, kwargs):
        raise UsageError("activation checkpointing would fill the key-value cache twice; pass use_cache=False")
    if (places := moving.get(block.training)) is None:
        places = [(module, name) for module in block.modules() for name, _ in module.named_buffers(recurse=False)]
    found = {place: getattr(*place).clone() for place in places}
    # The keywords travel as one argument, so that none is taken for an option of `checkpoint`.
    output = checkpoint(
        lambda keywords, *positional: forward(*positional, **keywords),
        kwargs,
        *args,
        use_reentrant=False,
        early_stop=not any(isinstance(m, jit.ScriptModule) for m in block.modules()),  # it cannot be interrupted
        context_fn=lambda: (nullcontext(), _Replay(found)),
    )
    if block.training not in moving:
        moving[block.training] = [place for place, before in found.items() if _moves(place, before)]
    return output


def _moves(place: _Place, before: Tensor) -> bool:
    return getattr(place[0], "track_running_stats", False) or not torch.equal(
        before.to_dense(), getattr(*place).to_dense()
    )


class _Replay(ExitStack):
    """Lends a block copies of its buffers as the first run found them. It is entered once for each backward pass."""

    def __init__(self, found: dict[_Place, Tensor]) -> None:
        super().__init__()
        self._found = found

    def __enter__(self) -> Self:
        for (module, name), buffer in self._found.items():
            self.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, buffer.clone())
        return self
