"""Python's and NumPy's random numbers, which all stages must draw alike, since each runs the top of `forward`.

Their global generators cannot be reseeded, since a loader's thread may be drawing from them. So for a while the two
modules' functions send the calling thread's draws to generators of its own.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

_MAKERS: dict[ModuleType, Any] = {random: random.Random, np.random: np.random.RandomState}


@dataclass
class _Dice:
    seed: int
    generators: dict[ModuleType, Any] = field(default_factory=dict)
    draws: int = 0


_current: ContextVar[_Dice | None] = ContextVar("dice", default=None)


def _draw(module: ModuleType, name: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (dice := _current.get()) is None:
        return plain(*args, **kwargs)
    if module not in dice.generators:
        dice.generators[module] = _MAKERS[module](dice.seed % 2**32)
    dice.draws += 1
    return getattr(dice.generators[module], name)(*args, **kwargs)


_DIVERTED = {
    module: {
        name: partial(_draw, module, name, getattr(module, name))
        for name in module.__all__
        if not name.startswith("_") and hasattr(maker, name)
    }
    for module, maker in _MAKERS.items()
}


@contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    plain = {module: {name: vars(module)[name] for name in names} for module, names in _DIVERTED.items()}
    token = _current.set(_Dice(seed))
    try:
        for module, functions in _DIVERTED.items():
            vars(module).update(functions)
        yield
    finally:
        _current.reset(token)
        for module, functions in plain.items():
            vars(module).update(functions)


def python_draws() -> int:
    """How many this thread has made under `python_seeded`."""
    return dice.draws if (dice := _current.get()) else 0
