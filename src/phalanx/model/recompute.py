"""Activation (gradient) checkpointing: each block keeps only its inputs, and runs again in backward.

Running twice must change nothing, so a second run neither changes a buffer nor fills a cache.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, jit, nn
from torch.utils.checkpoint import checkpoint

from phalanx.errors import UsageError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import passes_cache
from phalanx.model.kept_outputs import KEPT_OPERATIONS, KeptOutputs
from phalanx.model.patching import Order, wrap_method

_BufferKey = tuple[nn.Module, str]


def recomputers(model: nn.Module, setting: bool | str = True) -> dict[nn.Module, Callable[..., Any]]:
    """Returns each block's wrapper, which takes its `forward` and its arguments.

    `setting` is the value of `activation_checkpointing`.
    """
    kept = KEPT_OPERATIONS.get(setting)
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    return {block: partial(_checkpointed, block, kept, {}) for block in find_blocks(model) or children or [model]}


def recompute_blocks(model: nn.Module, undo: ExitStack, setting: bool | str = True) -> None:
    for block, recomputer in recomputers(model, setting).items():
        wrap_method(block, "forward", recomputer, undo, Order.RECOMPUTE, role="optional")


def _checkpointed(
    block: nn.Module,
    kept: frozenset[str] | None,
    mutable: dict[bool, list[_BufferKey]],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a block under `checkpoint`, and keeps the outputs of the operations in `kept`.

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
    # Only what `checkpoint` gets by position is saved, and so can be offloaded. All blocks share the other keywords.
    names = [name for name, value in kwargs.items() if _is_hidden_state(name, value)]
    shared = {name: value for name, value in kwargs.items() if name not in names}

    def run(keywords: dict[str, Any], *saved: Any) -> Any:
        return forward(*saved[len(names) :], **dict(zip(names, saved, strict=False)), **keywords)

    keeper = KeptOutputs(kept) if kept else nullcontext()
    output = checkpoint(
        run,
        shared,
        *(kwargs[name] for name in names),
        *args,
        use_reentrant=False,
        early_stop=not any(isinstance(m, jit.ScriptModule) for m in block.modules()),  # it cannot be interrupted
        context_fn=lambda: (keeper, _SecondRun(snapshot, keeper)),
    )
    if block.training not in mutable:
        mutable[block.training] = [key for key, before in snapshot.items() if _has_changed(key, before)]
    return output


def _is_hidden_state(name: str, value: Any) -> bool:
    return type(value) is Tensor and (value.requires_grad or name == "hidden_states")


def _has_changed(key: _BufferKey, before: Tensor) -> bool:
    module, name = key
    if getattr(module, "track_running_stats", False):
        return True
    return not torch.equal(before.to_dense(), getattr(module, name).to_dense())


class _SecondRun(ExitStack):
    """Gives a block copies of its buffers as they were before the first run. It is entered once for each backward."""

    def __init__(self, snapshot: dict[_BufferKey, Tensor], keeper: AbstractContextManager[Any]) -> None:
        super().__init__()
        self._snapshot, self._keeper = snapshot, keeper

    def __enter__(self) -> Self:
        for (module, name), buffer in self._snapshot.items():
            self.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, buffer.clone())
        self.enter_context(self._keeper)
        return self
