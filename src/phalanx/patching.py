"""Replaces a method of one module, until the engine closes."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from operator import itemgetter
from typing import Any

from torch import nn


class _Wrapped(partial[Any]):
    traced_as: Callable[..., Any] | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model belongs to no engine, so it gets the plain method."""
        return copy.deepcopy(self.args[-1], memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(-1), (self.args[-1:],)


def is_wrapped(method: Any) -> bool:
    return isinstance(method, _Wrapped)


def wrap_method(
    module: nn.Module,
    name: str,
    wrapper: Callable[..., Any],
    undo: ExitStack,
    *,
    traced_as: Callable[..., Any] | None = None,
) -> None:
    """Calls become `wrapper(method, *args, **kwargs)`. The signature stays visible, since transformers reads it.

    Inside a compiled block, `traced_as(module, *args, **kwargs)` takes its place. Without one, it breaks the graph.
    """
    method = getattr(module, name)
    if name in vars(module):
        undo.callback(setattr, module, name, method)
    else:
        undo.callback(delattr, module, name)
    wrapped = _Wrapped(wrapper, method)
    update_wrapper(wrapped, method)
    wrapped.traced_as = traced_as
    setattr(module, name, wrapped)
