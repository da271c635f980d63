"""Refuses a model in which a stage reads a Python variable that a later stage sets in `forward`.

One process would read what the previous micro-batch left there, but an earlier stage never runs that code. So while it
runs, such a variable holds an object whose every use raises. A stage that ignores or overwrites it is not affected.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from torch import Tensor

from phalanx.errors import UsageError
from phalanx.parallel.pipeline.replay.snapshot import find_item
from phalanx.parallel.pipeline.replay.variables import ABSENT, Scope, Variables
from phalanx.runtime.torch_private import tree_leaves

_BINARY_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_OTHER_USES = """bool int float complex index round trunc floor ceil neg pos abs invert eq ne lt le gt ge hash len iter
contains getitem setitem call format str array reduce_ex"""


class StaleValue:
    """Stands in for the value of a variable that a later stage sets."""

    def __init__(self, name: str, setter: int, reader: int, value: Any) -> None:
        self.__name, self.__setter, self.__reader = name, setter, reader
        self._in_forward = True
        if isinstance(value, Tensor):  # these stay the same from one micro-batch to the next
            self.dtype, self.device = value.dtype, value.device

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"the model cannot be split here, since stage {self.__setter} sets {self.__name} in forward and stage "
            f"{self.__reader} reads it in the next forward; choose split points that leave both in one stage, or set "
            "it between steps"
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes the model's `isinstance` a use. After the forward, only the engine's own can come upon a copy."""
        if self._in_forward:
            self._refuse()
        return StaleValue

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # a library asks whether it supports a protocol
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls)._refuse()

    def __repr__(self) -> str:
        return f"<{self.__name}, which pipeline stage {self.__setter} sets>"


for _name in (*_BINARY_OPERATORS.split(), *(f"r{name}" for name in _BINARY_OPERATORS.split()), *_OTHER_USES.split()):
    setattr(StaleValue, f"__{_name}__", StaleValue._refuse)


@contextmanager
def guard_stale_state(
    variables: Variables, setters: Iterable[tuple[tuple[str, str], int]], stage: int
) -> Iterator[None]:
    """Guards a stage's forward. `setters` has a variable's name and a path in it, with the last stage that sets it."""
    with ExitStack() as undo:
        for (name, path), setter in setters:
            if setter > stage and (place := _locate(variables, name, path)):
                value = _read(*place)
                stale = StaleValue(name + path, setter, stage, value)
                _write(*place, stale)
                undo.callback(_put_back, place[0], stale, value)
        yield


def _locate(variables: Variables, name: str, path: str) -> tuple[Any, Any] | None:
    """Returns the scope or container that holds the value at a path, and its key there."""
    place = variables.find(name)
    return find_item(*place, _read(*place), path, variables.is_whole) if place else None


def _read(owner: Any, key: Any) -> Any:
    return owner.read().get(key, ABSENT) if isinstance(owner, Scope) else owner[key]


def _write(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Scope):
        owner.write(key, value)
    else:
        owner[key] = value


def _put_back(owner: Any, stale: StaleValue, value: Any) -> None:
    """Restores a value, unless the stage has overwritten it. In a sequence it may have moved."""
    stale._in_forward = False
    items: list[tuple[Any, Any]]
    if isinstance(owner, Scope):
        items = list(owner.read().items())
    else:
        items = list(owner.items() if isinstance(owner, dict) else enumerate(owner))
    for key, item in items:
        if item is stale:
            _write(owner, key, value)
