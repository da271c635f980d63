"""Pickles a value for another stage, apart from its tensors. The result is never stored."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from phalanx.distributed import serialization
from phalanx.errors import UsageError


class UnsendableError(UsageError):
    """A value cannot be rebuilt on another rank."""


def dump(value: Any, describe: Callable[[Tensor], Any]) -> bytes:
    try:
        return serialization.dumps(value, describe)
    except pickle.PicklingError as error:
        raise UnsendableError(f"a {type(value).__name__} cannot be sent to another stage: {error}") from None


def load(data: bytes | bytearray, build: Callable[[Any], Tensor]) -> Any:
    try:
        return serialization.loads(data, build)
    except pickle.UnpicklingError as error:
        raise UsageError(f"a value from another stage cannot be rebuilt: {error}") from None


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> int:
        found.append(tensor)
        return 0

    dump(value, collect)
    return found
