"""Runs a function with some of its global names bound to other values, and leaves its module as it is."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any


def with_globals(function: Any, values: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Returns a copy of `function` that sees these globals, or None if its decorators cannot be copied.

    The copy reads all other globals from the original's module at each call, so it follows later changes to them.
    """
    module_globals = inspect.unwrap(function).__globals__
    own_globals = {**module_globals, **values}
    copy = _copy_with_globals(function, own_globals)
    if copy is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        own_globals.update({**module_globals, **values})
        return copy(*args, **kwargs)

    return call


def _copy_with_globals(function: Any, own_globals: dict[str, Any]) -> FunctionType | None:
    """Copies the innermost function onto `own_globals`, and each decorator's closure so that it calls that copy."""
    if not inspect.isfunction(function):
        return None
    names, cells = own_globals, function.__closure__ or ()
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        inner = _copy_with_globals(wrapped, own_globals)
        if inner is None or not any(_holds(cell, wrapped) for cell in cells):
            return None
        names = function.__globals__
        cells = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in cells)
    # torch.compile caches on the code object, and what it caches is valid for one dictionary of globals only.
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False
