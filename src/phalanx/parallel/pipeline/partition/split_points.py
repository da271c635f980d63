"""Defines `pipe_split()`, the mark of a split point, and finds the modules whose code calls it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType

from torch import nn

from phalanx.parallel.pipeline.replay.bytecode import names_in
from phalanx.parallel.pipeline.replay.variables import package_of
from phalanx.runtime.user_code import FRAMEWORKS

_listeners: list[Callable[[], None]] = []


def pipe_split() -> None:
    """Marks, in a module's `forward`, where the next pipeline stage begins. Without a pipeline it does nothing."""
    if _listeners:
        _listeners[-1]()


@contextmanager
def on_pipe_split(callback: Callable[[], None]) -> Iterator[None]:
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.pop()


def marked_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose methods name `pipe_split`, themselves or through the functions that they name."""

    def in_class(kind: type) -> bool:
        methods = (getattr(method, "__func__", method) for base in kind.__mro__ for method in vars(base).values())
        return any(_reaches_mark(method, set()) for method in methods)

    def in_attributes(module: nn.Module) -> bool:
        values = [*vars(module).values(), *module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        return any(_reaches_mark(getattr(value, "__func__", value), set()) for value in values if callable(value))

    kinds = set(filter(in_class, set(map(type, model.modules()))))
    return [module for module in model.modules() if type(module) in kinds or in_attributes(module)]


def _reaches_mark(function: object, seen: set[object]) -> bool:
    if function is pipe_split:
        return True
    if not isinstance(function, FunctionType) or function in seen:
        return False
    seen.add(function)
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or package_of(function) in FRAMEWORKS:
        return False
    found = names_in(function.__code__)
    names = found.globals | found.attributes | found.imports
    named = [*map(function.__globals__.get, names), *inspect.getclosurevars(function).nonlocals.values()]
    return "pipe_split" in names or any(_reaches_mark(value, seen) for value in named)
