"""Takes the engine's torch function modes off for the length of a block, in which each would slow down every call."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import jit, nn
from torch.overrides import TorchFunctionMode

from phalanx.model.blocks import find_blocks
from phalanx.model.patching import Order, has_own_forward, is_compiled_by_script, untraced, wrap_method
from phalanx.runtime.torch_private import current_function_mode, pop_function_mode, push_function_mode


class BlockMode(TorchFunctionMode):
    """A mode that decides, for each call of a block, whether it must see the block's torch calls."""

    def call_block(self, block: nn.Module, arguments: Any, forward: Callable[[], Any]) -> Any:
        """Runs `forward`, while this mode is off. To see the calls, enter `self` around it."""
        raise NotImplementedError


class BlockWrappers:
    """The blocks are wrapped only once a mode is in use, so that other models stay as they are."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.model, self._undo, self._is_attached = model, undo.enter_context(ExitStack()), False

    def attach(self) -> None:
        if self._is_attached:
            return
        self._is_attached = True
        for block in () if is_compiled_by_script(self.model) else find_blocks(self.model):
            if not (has_own_forward(block) or isinstance(block, jit.ScriptModule)):
                wrapper = partial(_call_block, block)
                wrap_method(block, "forward", wrapper, self._undo, Order.MODES, role="optional", in_graph=untraced)


def _call_block(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(current_function_mode(), BlockMode):
        return forward(*args, **kwargs)
    mode = pop_function_mode()
    try:
        return mode.call_block(block, (args, kwargs), partial(_call_under, mode, block, forward, args, kwargs))
    finally:
        push_function_mode(mode)


def _call_under(asked: BlockMode, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Asks the next mode too, unless this one has put itself back on."""
    if current_function_mode() is asked:
        return forward(*args, **kwargs)
    return _call_block(block, forward, *args, **kwargs)
