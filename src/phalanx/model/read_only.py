"""Keeps a probe from repeating the writes to parameters that the real run makes, such as a momentum encoder's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.model.tensor_calls import is_called_by_engine, name_of, tensors_among

_ALIASES = frozenset(["data", "detach", "view", "view_as", "narrow", "t", "T", "__getitem__"])
_IN_PLACE = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])


class ReadOnlyParameters(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._aliases = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not any(map(self._is_parameter, tensors_among(args[:1]))):
            return function(*args, **(kwargs or {}))
        name = name_of(function)
        is_setter = name == "data" and len(args) == 2
        is_write = is_setter or name in _IN_PLACE or (name.endswith("_") and not name.endswith(("__", "grad_")))
        if is_write and not is_called_by_engine():
            return None if is_setter else args[0]
        result = function(*args, **(kwargs or {}))
        if name in _ALIASES and isinstance(result, Tensor) and (name != "__getitem__" or result._is_view()):
            self._aliases[result] = True
        return result

    def _is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._aliases
