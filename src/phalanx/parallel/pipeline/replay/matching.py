"""Finds the logged call that a replayed call stands for.

Ranks may make the same calls in different orders, since each process iterates over a set of strings in an order of its
own. A call is therefore identified by its arguments. Among equal calls, the call site decides, and then the order.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from phalanx.distributed import Group
from phalanx.parallel.pipeline.replay.snapshot import leaves
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.runtime.buffers import bytes_to_read
from phalanx.runtime.torch_private import DisableTorchFunction

_PLAIN = frozenset((bool, int, float, complex, bytes, range, type(None), type(...), torch.dtype, torch.memory_format))
_DEVICE_INDEX = re.compile(r"(?<=^cuda):\d+$")
_LONGEST_TEXT = 200  # of a call's plain arguments; the rest is replaced by a checksum
_PARAMETER = "parameter "
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}

# An argument that is not a plain value: its name in the logs, and where the model keeps it or else a checksum of it.
# Either may be empty, and on one rank only: `weight.float()` gives the weight itself a name on the rank that runs it.
Operand = tuple[str, str]


class CallId(NamedTuple):
    """Identifies a call in terms that all ranks share."""

    label: str
    arguments: str  # the plain ones, with `_` for each operand
    operands: tuple[Operand, ...]
    site: int

    def __str__(self) -> str:
        operands = [name.rpartition("@")[0].removesuffix("#1") or origin for name, origin in self.operands]
        return f"{self.label}({self.arguments})" + (f" on {', '.join(operands)}" if any(operands) else "")


class ReplayEntry(NamedTuple):
    """Records one call of an opaque module, or one torch call between such modules."""

    call: CallId
    result: bytes  # pickled, with names for its tensors


class PendingCalls:
    """Holds the logged calls that a stage has yet to replay."""

    def __init__(self, entries: Iterable[ReplayEntry]) -> None:
        self._entries = dict(enumerate(entries))
        self._by_label: defaultdict[str, list[int]] = defaultdict(list)
        for position, entry in self._entries.items():
            self._by_label[entry.call.label].append(position)
        self._origins = {origin for entry in self._entries.values() for _, origin in entry.call.operands}

    def first(self) -> CallId | None:
        return next((entry.call for entry in self._entries.values()), None)

    def has(self, label: str) -> bool:
        return bool(self._by_label.get(label))

    def take(self, call: CallId) -> ReplayEntry | None:
        """Removes and returns the entry that `call` stands for, if there is one."""
        best, best_score = None, (-1, False)
        candidates = ((each, position) for each in _spellings(call) for position in self._by_label[each.label])
        for spelling, position in candidates:
            logged = self._entries[position].call
            if logged.arguments != call.arguments or len(logged.operands) != len(call.operands):
                continue
            pairs = zip(spelling.operands, logged.operands, strict=True)
            verdicts = [_is_same(ours, theirs, self._origins) for ours, theirs in pairs]
            score = verdicts.count(True), logged.site == call.site
            if False not in verdicts and score > best_score:
                best, best_score = position, score
                if score == (len(verdicts), True):
                    break
        if best is None:
            return None
        self._by_label[self._entries[best].call.label].remove(best)
        return self._entries.pop(best)


def _spellings(call: CallId) -> list[CallId]:
    """Python turns `a > b` into `b < a` if b's class derives from a's, as a placeholder's does from a tensor's."""
    module, colon, name = call.label.rpartition(":")
    if call.arguments != "_, _" or (operator := name.strip("_")) not in _MIRRORED:
        return [call]
    label = module + colon + name.replace(operator, _MIRRORED[operator])
    return [call, call._replace(label=label, operands=call.operands[::-1])]


def _is_same(ours: Operand, theirs: Operand, logged_origins: set[str]) -> bool | None:
    """Returns whether two operands are one value, or None if that is unknown."""
    (name, origin), (their_name, their_origin) = ours, theirs
    if name and their_name:
        return name == their_name
    if not (origin and their_origin):
        return None
    if origin == their_origin:
        return True
    # An origin that the log never mentions proves nothing: it may be a cache's key that holds the device, or a
    # checksum of uninitialized memory.
    return False if origin.startswith(_PARAMETER) or origin in logged_origins else None


class CallIdentifier:
    """Describes the calls of one stage's forward."""

    def __init__(
        self, modules: Mapping[nn.Module, str], variables: Variables, name_in_logs: Callable[[Tensor], str]
    ) -> None:
        self._modules, self._variables, self._name_in_logs = modules, variables, name_in_logs
        self._registered: dict[int, tuple[Tensor, str]] = {}  # holds each tensor, so that its id is not reused
        for module, name in modules.items():
            for kind, table in ((_PARAMETER, module._parameters), ("buffer ", module._buffers)):
                for key, tensor in table.items():
                    if tensor is not None:
                        self._registered[id(tensor)] = tensor, kind + f"{name}.{key}".lstrip(".")

    def identify(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any], site: int) -> CallId:
        operands: list[Operand] = []
        parts = [self._text(value, operands) for value in args]
        parts += [f"{key}={self._text(kwargs[key], operands)}" for key in sorted(kwargs)]
        text = ", ".join(parts)
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}... {_checksum(text.encode())}"
        return CallId(label, text, tuple(operands), site)

    def _text(self, value: Any, operands: list[Operand], *, nested: bool = False) -> str:
        """Returns a value as text, and appends its operands. `nested`: it is an attribute of an argument."""
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if kind is str:
            return repr(_DEVICE_INDEX.sub("", value))
        if issubclass(kind, Tensor):
            operands.append(self._operand(value))
            return "_"
        if issubclass(kind, list | tuple):
            return f"[{', '.join(self._text(item, operands, nested=nested) for item in value)}]"
        if issubclass(kind, dict):
            items = sorted(((self._text(key, []), item) for key, item in value.items()), key=lambda pair: pair[0])
            texts = (f"{key}: {self._text(item, operands, nested=nested)}" for key, item in items)
            return f"{{{', '.join(texts)}}}"
        if kind is torch.device:  # each rank has its own
            return "device"
        if kind is Group:  # each stage has its own
            return value.name
        if kind is slice:
            return ":".join(self._text(part, operands) for part in (value.start, value.stop, value.step))
        if issubclass(kind, set | frozenset):
            return f"{{{', '.join(sorted(self._text(item, []) for item in value))}}}"
        if issubclass(kind, Enum | np.generic):
            return str(value)
        if issubclass(kind, nn.Module):
            return self._modules.get(value, kind.__name__)
        if not nested:
            operands.append(("", self._object_checksum(value)))
        return "_"

    def _object_checksum(self, value: Any) -> str:
        """Returns a checksum of an array's values, a function's name and captured values, or an object's attributes."""
        if type(value) is np.ndarray:
            return "" if value.dtype.hasobject else _checksum(value.tobytes())
        contents = [getattr(value, "__qualname__", type(value).__name__)]
        with suppress(TypeError, ValueError, RecursionError):  # no `__dict__`, an empty cell, or a cycle
            if type(value) is FunctionType:
                captured = [cell.cell_contents for cell in value.__closure__ or ()]
                contents += [value.__code__.co_firstlineno, value.__defaults__, captured]
            else:
                contents.append(dict(vars(value)))
            operands: list[Operand] = []
            text = self._text(contents, operands, nested=True)
            return _checksum(f"{text}{operands}".encode())
        return _checksum(str(contents[0]).encode())

    def _operand(self, tensor: Tensor) -> Operand:
        name, key = self._name_in_logs(tensor), id(tensor)
        if known := self._registered.get(key):
            return name, known[1]
        if name:
            return name, ""
        self._registered[key] = known = self._stored.get(key) or (tensor, _tensor_checksum(tensor))
        return "", known[1]

    @cached_property
    def _stored(self) -> dict[int, tuple[Tensor, str]]:
        """The tensors in the model's Python variables, by id. Few models use one outside an opaque module."""
        variables = self._variables
        return {
            id(leaf): (leaf, name + path)
            for name, value in variables.named_values()
            if type(value) not in _PLAIN
            for path, leaf in leaves(value, variables.is_whole)
            if issubclass(type(leaf), Tensor) and not self._name_in_logs(leaf)
        }


def call_site(frame: FrameType | None, boundaries: Sequence[CodeType], outer: int) -> int:
    """Returns a hash of the model's own frames, from `frame` up to a boundary, and of the site `outer` of that."""
    positions = [outer]
    while frame is not None and not any(frame.f_code is code for code in boundaries):
        if not frame.f_globals.get("__name__", "").startswith(("phalanx.", "torch.")):
            positions += frame.f_code.co_firstlineno, frame.f_lasti
        frame = frame.f_back
    return hash(tuple(positions))  # unlike a string's, an integer's hash is the same in all processes


def _tensor_checksum(tensor: Tensor) -> str:
    with DisableTorchFunction(), suppress(RuntimeError):  # one without storage
        if type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_meta):
            return _checksum(bytes_to_read(tensor).cpu().numpy().tobytes())
    return ""


def _checksum(data: bytes) -> str:
    return f"<{zlib.crc32(data):08x}>"
