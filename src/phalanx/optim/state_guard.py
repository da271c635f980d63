"""Stands in for `optimizer.state` while the engine holds that state in shards.

The optimizer's own mapping is then empty, so a script that reset or edited it would change nothing, and never know.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor

from phalanx.errors import UsageError

HELD_STATE = (
    "the engine holds the optimizer state in shards, so optimizer.state cannot be read, changed or replaced; to reset "
    "it, close the engine and build another with a new optimizer"
)


class StateGuard(MutableMapping[Any, Any]):
    def __init__(self, plain: Any, is_held: Callable[[], bool]) -> None:
        """`plain` is the optimizer's own mapping, which keeps what belongs to no parameter."""
        self.plain, self._is_held = plain, is_held

    def __getitem__(self, key: Any) -> Any:
        self._refuse(isinstance(key, Tensor))
        return self.plain[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._refuse(isinstance(key, Tensor))
        self.plain[key] = value

    def __delitem__(self, key: Any) -> None:
        self._refuse(isinstance(key, Tensor))
        del self.plain[key]

    def __contains__(self, key: Any) -> bool:
        self._refuse(isinstance(key, Tensor))
        return key in self.plain

    def __iter__(self) -> Iterator[Any]:
        self._refuse(True)
        return iter(self.plain)

    def __len__(self) -> int:
        self._refuse(True)
        return len(self.plain)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the optimizer belongs to no engine."""
        return defaultdict, (dict, dict(self.plain))

    def _refuse(self, is_of_parameters: bool) -> None:
        if is_of_parameters and self._is_held():
            raise UsageError(HELD_STATE)


def plain_state(optimizer: Any) -> Any:
    return optimizer.state.plain if isinstance(optimizer.state, StateGuard) else optimizer.state
