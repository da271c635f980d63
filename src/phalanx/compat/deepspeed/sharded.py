"""The attributes by which DeepSpeed's scripts recognise a sharded parameter, and the engine that holds one."""

import enum
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.engine import Engine
from phalanx.engine.lending import Lender
from phalanx.errors import UsageError

_MARKS = ("ds_id", "ds_status", "ds_shape", "ds_numel")
_numbers = itertools.count()
_open: "weakref.WeakSet[ShardedParameters]" = weakref.WeakSet()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class ShardedParameters:
    """Those of one open engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.lender = engine, Lender(engine)
        self.in_training_pass = False  # from a forward pass with gradients to its backward pass
        self._blocks = 0  # that have parameters gathered
        (mark_as_sharded if engine.config.zero.stage == 3 else _unmark)(engine.model.parameters())
        _open.add(self)

    @contextmanager
    def gathered(self, parameters: Sequence[nn.Parameter], writer: int | None, call: str) -> Iterator[None]:
        if self.in_training_pass and torch.is_grad_enabled() and writer is None:
            yield  # the engine gathers them as they are read, with their gradients
            return
        with self.lender.lending(parameters, writer, call):
            self._blocks += 1
            _set_status(parameters, ZeroParamStatus.AVAILABLE)
            try:
                yield
            finally:
                self._blocks -= 1
                _set_status(parameters, ZeroParamStatus.NOT_AVAILABLE)

    def require_none_gathered(self, call: str) -> None:
        if self._blocks:
            raise UsageError(f"{call} cannot be called inside zero.GatheredParameters; end that block first")

    def close(self) -> None:
        _open.discard(self)
        _unmark(self._engine.model.parameters())


def engine_of(parameter: Tensor) -> ShardedParameters | None:
    return next((each for each in _open if each.lender.holds(parameter)), None)


def mark_as_sharded(parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            marks = next(_numbers), ZeroParamStatus.NOT_AVAILABLE, parameter.shape, parameter.numel()
            vars(parameter).update(zip(_MARKS, marks, strict=True))


def _unmark(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        for name in _MARKS:
            vars(parameter).pop(name, None)


def _set_status(parameters: Iterable[Any], status: ZeroParamStatus) -> None:
    for parameter in parameters:
        parameter.ds_status = status
