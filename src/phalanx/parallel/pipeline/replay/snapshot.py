"""Notices and undoes changes to Python values.

A value is looked into only so far: what lies in a large collection is taken for data, which `forward` leaves alone.
"""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from phalanx.parallel.pipeline.replay.variables import ABSENT, REGISTERS, Scope, Variables, slots_of

Enters = Callable[[Any], bool]  # whether an object's attributes belong to a value

_PLAIN = (bool, int, float, str, bytes, type(None))
_ATOMS = frozenset((*_PLAIN, Tensor))
_COLLECTIONS = (dict, list, tuple, set, deque)
_DICE = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ITEMS = 4096  # that are looked at in one value; the containers in a container share its allowance
_FEWEST = 8  # of an allowance


class Snapshot:
    """Some values, and the content of what is mutable in them. A container keeps its identity."""

    def __init__(self, values: Sequence[Any], enters: Enters, *, only_watching: bool = False) -> None:
        self.values, self._enters, self._only_watching = values, enters, only_watching
        self._contents: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._large: list[tuple[Any, int, tuple[Any, ...]]] = []  # these count as intact while their length is
        for value in values:
            if type(value) not in _ATOMS:
                self._hold(value, _ITEMS)

    def hold_tables(self, tables: Iterable[Any]) -> None:
        self._contents |= {id(table): (table, _content(table)) for table in tables}

    def intact(self) -> bool:
        for container, content in self._contents.values():
            if not all_same(_content(container), content):
                return False
        return not self._large or all(len(container) == length for container, length, _ in self._large)

    def restore(self) -> None:
        for container, content in (*self._contents.values(), *((each, held) for each, _, held in self._large)):
            if not all_same(_content(container), content):
                _refill(container, content)

    def _hold(self, value: Any, allowance: int) -> None:
        for container in _containers(value, self._enters):
            if isinstance(container, _COLLECTIONS) and len(container) > allowance:
                self._large.append((container, len(container), () if self._only_watching else _content(container)))
            elif id(container) not in self._contents:
                self._contents[id(container)] = container, (content := _content(container))
                inner = [item for item in content if type(item) not in _ATOMS]
                for item in inner if (share := allowance // max(len(inner), 2)) >= _FEWEST else ():
                    self._hold(item, share)


def everything(variables: Variables) -> Snapshot:
    values = {id(value): value for scope in variables.scopes for value in scope.read().values()}
    held, modules = (
        Snapshot(list(values.values()), variables.is_whole),
        [s.owner for s in variables.attributes.values()],
    )
    registers = (table[key] for table in modules for key in REGISTERS)
    held.hold_tables((*modules, *registers, *variables.outer, *variables.of_loss))
    return held


@contextmanager
def variables_kept(variables: Variables) -> Iterator[None]:
    held = everything(variables)
    try:
        yield
    finally:
        held.restore()


def leaves(value: Any, enters: Enters, allowance: int = _ITEMS) -> Iterator[tuple[str, Any]]:
    """All that a value holds, each with its path. A sequence counts from its end, which is where it grows."""
    containers = _containers(value, enters) if allowance >= _FEWEST and type(value) not in _ATOMS else []
    if not containers:
        yield "", value
    for container in (each.read() if isinstance(each, Scope) else each for each in containers):
        if not isinstance(container, _COLLECTIONS):
            yield "", _dice_state(container)
            continue
        yield "", f"{(length := len(container))} items"
        content = _content(container) if 0 < length <= allowance else ()
        items = content[-length:]
        share = allowance // max(sum(type(item) not in _ATOMS for item in items), 2)
        for at, (key, item) in enumerate(zip(content, items, strict=False)):
            step = f".{key if isinstance(key, str | int) else at}" if len(content) > length else f"[{at - length}]"
            yield from ((step + path, leaf) for path, leaf in leaves(item, enters, share))


def same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in _PLAIN and type(one) is type(other) and one == other)


def all_same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(ones) == len(others) and (all(map(is_, ones, others)) or all(map(same, ones, others)))


def _containers(value: Any, enters: Enters) -> list[Any]:
    if issubclass(kind := type(value), (*_COLLECTIONS, *_DICE)):
        return [] if kind is random.SystemRandom else [value]
    if issubclass(kind, Tensor | nn.Module | type) or not enters(value):
        return []
    slots = slots_of(value)
    return [*([vars(value)] if kind.__dictoffset__ else ()), *([Scope("", value, slots)] if slots else ())]


def _content(container: Any) -> tuple[Any, ...]:
    """A dict's keys, and then its values."""
    if type(container) is Scope:
        container = container.read()
    if isinstance(container, dict):
        return (*container.keys(), *container.values()) if container else ()
    return tuple(container) if isinstance(container, _COLLECTIONS) else (_dice_state(container),)


def _refill(container: Any, content: tuple[Any, ...]) -> None:
    pairs = zip(content, content[len(content) // 2 :], strict=False)
    if isinstance(container, Scope):
        now, then = container.read(), dict(pairs)
        for key in (key for key in now | then if now.get(key, ABSENT) is not then.get(key, ABSENT)):
            container.write(key, then.get(key, ABSENT))
    elif isinstance(container, dict):
        container.clear()
        for key, value in pairs:
            container[key] = value
    elif isinstance(container, list | deque | set):
        container.clear()
        container.update(content) if isinstance(container, set) else container.extend(content)
    elif isinstance(container, torch.Generator):
        container.set_state(torch.frombuffer(bytearray(content[0]), dtype=torch.uint8))
    elif isinstance(container, np.random.Generator):
        container.bit_generator.state = pickle.loads(content[0])
    else:
        container.__setstate__(pickle.loads(content[0]))


def _dice_state(dice: Any) -> bytes:
    if isinstance(dice, torch.Generator):
        with torch._C.DisableTorchFunction():
            return dice.get_state().numpy().tobytes()
    return pickle.dumps(dice.bit_generator.state if isinstance(dice, np.random.Generator) else dice.__getstate__())
