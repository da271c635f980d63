"""Replaces a method of one module, until the engine closes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Calls become `wrapper(method, *args, **kwargs)`. The signature stays visible, since transformers reads it."""
    method = getattr(module, name)
    if name in vars(module):
        undo.callback(setattr, module, name, method)
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, update_wrapper(partial(wrapper, method), method))
