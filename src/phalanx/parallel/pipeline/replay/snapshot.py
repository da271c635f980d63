"""Notices and undoes changes to Python values.

A value is searched only to a limit: what lies in a large collection is taken for data, which `forward` leaves alone.
"""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from phalanx.parallel.pipeline.replay.variables import ABSENT, REGISTRIES, Scope, Variables, slots_of
from phalanx.runtime.torch_private import DisableTorchFunction

ShouldEnter = Callable[[Any], bool]  # whether an object's attributes belong to a value


class Length(NamedTuple):
    """Stands for a container among the leaves of a value."""

    items: int


_PLAIN = (bool, int, float, str, bytes, type(None))
_ATOMS = frozenset((*_PLAIN, Tensor))
_COMPARED_BY_VALUE = frozenset((*_PLAIN, Length))
_COLLECTIONS = (dict, list, tuple, set, deque)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 4096  # that are looked at in one value; the containers in a container share its budget
_LEAST_BUDGET = 8  # a container with a smaller budget is not entered


class Snapshot:
    """Saves some values and the content of the containers in them. Restoring keeps each container's identity."""

    def __init__(self, values: Sequence[Any], should_enter: ShouldEnter, *, compare_only: bool = False) -> None:
        self.values, self._enters, self._only_watching = values, should_enter, compare_only
        self._contents: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._large: list[tuple[Any, int, tuple[Any, ...]]] = []  # these count as unchanged while their length is
        for value in values:
            if type(value) not in _ATOMS:
                self._save(value, _MOST_ITEMS)

    def add_tables(self, tables: Iterable[Any]) -> None:
        """Saves dicts or scopes, without entering their values."""
        self._contents |= {id(table): (table, _content(table)) for table in tables}

    def unchanged(self) -> bool:
        for container, content in self._contents.values():
            if not all_same(_content(container), content):
                return False
        return not self._large or all(len(container) == length for container, length, _ in self._large)

    def restore(self) -> None:
        for container, content in (*self._contents.values(), *((each, saved) for each, _, saved in self._large)):
            if not all_same(_content(container), content):
                _refill(container, content)

    def _save(self, value: Any, budget: int) -> None:
        for container in _containers(value, self._enters):
            if isinstance(container, _COLLECTIONS) and len(container) > budget:
                self._large.append((container, len(container), () if self._only_watching else _content(container)))
            elif id(container) not in self._contents:
                content = _content(container)
                self._contents[id(container)] = container, content
                inner = [item for item in content if type(item) not in _ATOMS]
                share = budget // max(len(inner), 2)
                if share >= _LEAST_BUDGET:
                    for item in inner:
                        self._save(item, share)


def snapshot_variables(variables: Variables) -> Snapshot:
    """Saves all variables, and each module's tables of parameters, buffers and children."""
    values = {id(value): value for scope in variables.scopes for value in scope.read().values()}
    snapshot = Snapshot(list(values.values()), variables.is_whole)
    modules = [scope.owner for scope in variables.attributes.values()]
    registries = [table[key] for table in modules for key in REGISTRIES]
    snapshot.add_tables((*modules, *registries, *variables.external, *variables.of_loss))
    return snapshot


@contextmanager
def preserve_variables(variables: Variables) -> Iterator[None]:
    snapshot = snapshot_variables(variables)
    try:
        yield
    finally:
        snapshot.restore()


def leaves(value: Any, should_enter: ShouldEnter, budget: int = _MOST_ITEMS) -> Iterator[tuple[str, Any]]:
    """Yields all that a value holds, each with its path. A container yields its `Length`, and then its items."""
    containers = _containers(value, should_enter) if budget >= _LEAST_BUDGET and type(value) not in _ATOMS else []
    if not containers:
        yield "", value
    for container in containers:
        content = container.read() if isinstance(container, Scope) else container
        if not isinstance(content, _COLLECTIONS):
            yield "", _generator_state(content)
            continue
        yield "", Length(len(content))
        items = _items(content) if len(content) <= budget else []
        share = budget // max(sum(type(item) not in _ATOMS for _, _, item in items), 2)
        for step, _, item in items:
            yield from ((step + path, leaf) for path, leaf in leaves(item, should_enter, share))


def find_item(owner: Any, key: Any, value: Any, path: str, should_enter: ShouldEnter) -> tuple[Any, Any] | None:
    """Returns the container and key of the leaf at `path` in `value`, which `owner` holds under `key`.

    For a leaf in a tuple or a set, it returns the place of that tuple or set.
    """
    if not path or isinstance(value, tuple | set):
        return owner, key
    for container in _containers(value, should_enter):
        content = container.read() if isinstance(container, Scope) else container
        for step, inner_key, item in _items(content) if isinstance(content, _COLLECTIONS) else ():
            rest = path.removeprefix(step)
            if rest != path and rest[:1] in ("", ".", "["):
                return find_item(container, inner_key, item, rest, should_enter)
    return None


def _items(collection: Any) -> list[tuple[str, Any, Any]]:
    """Returns each item's step in a path, its key and itself. A sequence counts from its end, where it grows."""
    if isinstance(collection, dict):
        entries = enumerate(list(collection.items()))
        return [(f".{key if isinstance(key, str | int) else at}", key, item) for at, (key, item) in entries]
    items = list(collection)
    return [(f"[{at - len(items)}]", at, item) for at, item in enumerate(items)]


def same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in _COMPARED_BY_VALUE and type(one) is type(other) and one == other)


def all_same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(ones) == len(others) and (all(map(is_, ones, others)) or all(map(same, ones, others)))


def _containers(value: Any, should_enter: ShouldEnter) -> list[Any]:
    if issubclass(kind := type(value), (*_COLLECTIONS, *_GENERATORS)):
        return [] if kind is random.SystemRandom else [value]
    if issubclass(kind, Tensor | nn.Module | type) or not should_enter(value):
        return []
    containers: list[Any] = [vars(value)] if kind.__dictoffset__ else []
    if slots := slots_of(value):
        containers.append(Scope("", value, slots))
    return containers


def _content(container: Any) -> tuple[Any, ...]:
    """Returns a container's items; for a dict, its keys and then its values."""
    if type(container) is Scope:
        container = container.read()
    if isinstance(container, dict):
        return (*container.keys(), *container.values()) if container else ()
    return tuple(container) if isinstance(container, _COLLECTIONS) else (_generator_state(container),)


def _refill(container: Any, content: tuple[Any, ...]) -> None:
    pairs = zip(content, content[len(content) // 2 :], strict=False)
    if isinstance(container, Scope):
        current, saved = container.read(), dict(pairs)
        for key in current | saved:
            if current.get(key, ABSENT) is not saved.get(key, ABSENT):
                container.write(key, saved.get(key, ABSENT))
    elif isinstance(container, dict):
        container.clear()
        for key, value in pairs:
            container[key] = value
    elif isinstance(container, set):
        container.clear()
        container.update(content)
    elif isinstance(container, list | deque):
        container.clear()
        container.extend(content)
    elif isinstance(container, torch.Generator):
        container.set_state(torch.frombuffer(bytearray(content[0]), dtype=torch.uint8))
    elif isinstance(container, np.random.Generator):
        container.bit_generator.state = pickle.loads(content[0])
    else:
        container.__setstate__(pickle.loads(content[0]))


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with DisableTorchFunction():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.__getstate__())
