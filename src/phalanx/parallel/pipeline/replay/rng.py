"""Seeds the global generators of `random` and `numpy.random`, so that all stages draw the same numbers in `forward`.

The generators' state is swapped for the length of a stage's forward. Other threads share that state, and a data loader
may be drawing from it. So it is swapped only for a model whose code refers to one of the generators.
"""

import pickle
import random
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from phalanx.parallel.pipeline.replay.bytecode import names_in
from phalanx.runtime.user_code import UserCode

# The two modules, and the hidden instances whose methods are their functions.
_GLOBAL_RNGS = (random, np.random, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_NEVER_DRAWING = frozenset(("torch", "numpy", "phalanx", *sys.stdlib_module_names)) - {"__main__"}
_MOST_ITEMS = 64  # a larger collection is taken for data, and not for a list of transforms


@contextmanager
def global_rngs_seeded(seed: int) -> Iterator[None]:
    """Draws from `seed`, and leaves the script's own streams where they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def global_rng_digest() -> int:
    """Returns a checksum of both generators' state, which is comparable between ranks."""
    return zlib.crc32(pickle.dumps((random.getstate(), np.random.get_state(legacy=False))))


def refers_to_global_rng(values: Iterable[Any], attributes: Collection[str], user_code: UserCode) -> bool:
    """Returns whether any of the `values` that a model's code reaches may draw from a global generator.

    `attributes` are the attribute names in that code. The user's functions are among the values one by one. A library's
    code is not followed, so its classes and functions are judged by the whole file that defines them.
    """

    def may_draw(value: Any) -> bool:
        if _is_global_rng(value):
            return True
        if isinstance(value, FunctionType):
            return _function_may_draw(value) if user_code.owns(value.__module__) else _file_may_draw(value.__module__)
        kind = value if isinstance(value, type) else type(value)
        called = [base for base in kind.__mro__ if base is kind or "forward" in vars(base) or "__call__" in vars(base)]
        return any(not user_code.owns(base.__module__) and _file_may_draw(base.__module__) for base in called)

    return any(may_draw(item) for value in values for item in (value, *_members(value, attributes)))


def _members(value: Any, attributes: Collection[str]) -> list[Any]:
    """Returns the named attributes of a Python module, or the callables in a small collection."""
    if isinstance(value, ModuleType):
        if value.__name__.partition(".")[0] in _NEVER_DRAWING:
            return []
        return [member for name, member in list(vars(value).items()) if name in attributes]
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        return list(filter(callable, list(value.values() if type(value) is dict else value)))
    return []


def _is_global_rng(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
    return any(owner is each for each in _GLOBAL_RNGS)


def _function_may_draw(function: FunctionType) -> bool:
    names = names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names.globals]
    if any(map(_is_global_rng, named)) or names.imports & {"random", "numpy.random"}:
        return True
    return "random" in names.attributes and ("numpy" in names.imports or any(value is np for value in named))


@cache
def _file_may_draw(module: str | None) -> bool:
    if module not in sys.modules or module.partition(".")[0] in _NEVER_DRAWING:
        return False
    values = list(vars(sys.modules[module]).values())
    classes = [value for value in values if isinstance(value, type) and value.__module__ == module]
    values += [member for kind in classes for member in vars(kind).values()]
    functions = [function for value in values for function in _with_wrapped(value) if function.__module__ == module]
    return any(map(_function_may_draw, functions))


def _with_wrapped(value: Any) -> Iterator[FunctionType]:
    """Yields a function, and each one under its decorators."""
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    while isinstance(value, FunctionType):
        yield value
        value = vars(value).get("__wrapped__")
