"""Pickles for other ranks, which can name only allowed classes. Tensors travel apart from them.

Invariant: loading imports nothing, and calls nothing but the classes of plain values, this module's builders, and
what the script has allowed. Any other object is made empty and given its state, so its constructor never runs. The
sender applies the same rules, and so fails before a peer waits for it.
"""

import copyreg
import dataclasses
import io
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.runtime.user_code import UserCode

_LISTED = {
    "builtins": "bool int float complex str bytes bytearray tuple list set frozenset dict range slice",
    "collections": "OrderedDict defaultdict deque Counter",
    "types": "SimpleNamespace",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "_io": "BytesIO",
    "torch": "Size device dtype layout memory_format",
    "torch.serialization": "_get_layout",
    __name__: "_empty _array _ellipsis",
}
_VALUES = frozenset(f"{module}.{name}" for module, names in _LISTED.items() for name in names.split())
# Classes that derive from these are values too.
_BASES = frozenset(
    (
        "enum.Enum",
        "pathlib.PurePath",
        "pathlib._local.PurePath",
        "transformers.utils.generic.ModelOutput",
        "transformers.cache_utils.CacheLayerMixin",
        "transformers.cache_utils.LinearAttentionCacheLayerMixin",
    )
)
_HOLDERS = (
    "torch.distributions.",
    "transformers.cache_utils",
    "transformers.models.",
)  # modules whose classes hold state
_PROTOCOL = 5


def dumps(value: Any, describe: Callable[[Tensor], Any]) -> bytes:
    """Stores `describe(tensor)` in place of each tensor. Raises `pickle.PicklingError`."""
    pickler = _Pickler(file := io.BytesIO(), _PROTOCOL)
    pickler.describe = describe
    try:
        pickler.dump(value)
    except (TypeError, AttributeError, ValueError) as error:
        raise pickle.PicklingError(str(error)) from None
    return file.getvalue()


def loads(data: bytes | bytearray, build: Callable[[Any], Tensor]) -> Any:
    """Makes each tensor with `build(description)`. Raises `pickle.UnpicklingError` for a class that is not allowed."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.build = build
    return unpickler.load()


class _Pickler(pickle.Pickler):
    describe: Callable[[Tensor], Any]

    def persistent_id(self, item: Any) -> Any:
        return self.describe(item) if isinstance(item, Tensor) else None

    def reducer_override(self, item: Any) -> Any:
        if item is Ellipsis:
            return _ellipsis, ()
        is_code = isinstance(item, type | FunctionType | BuiltinFunctionType)
        named: Any = item if is_code else type(item)
        if _may_call(named):
            return NotImplemented
        if named is np.ndarray or isinstance(item, np.generic):
            np.save(file := io.BytesIO(), item, allow_pickle=False)
            return _array, (file.getvalue(), named is not np.ndarray)
        if not is_code and _may_fill(named):
            make, arguments, *state = item.__reduce_ex__(_PROTOCOL)
            if make is copyreg.__newobj__ and arguments == (named,):  # type: ignore[attr-defined]
                return _empty, (named.__module__, named.__qualname__), *state
        raise pickle.PicklingError(_refusal(_name_of(named)))


class _Unpickler(pickle.Unpickler):
    build: Callable[[Any], Tensor]

    def persistent_load(self, description: Any) -> Tensor:
        return self.build(description)

    def find_class(self, module: str, name: str) -> Any:
        found = _find(module, name)
        if isinstance(found, torch.dtype | torch.memory_format) or (callable(found) and _may_call(found)):
            return found
        raise pickle.UnpicklingError(_refusal(f"{module}.{name}"))


def _empty(module: str, name: str) -> Any:
    found: Any = _find(module, name)
    if not (isinstance(found, type) and _may_fill(found)):
        raise pickle.UnpicklingError(_refusal(f"{module}.{name}"))
    return found.__new__(found)  # type: ignore[call-overload]


def _array(data: bytes, is_scalar: bool) -> Any:
    """NumPy's own pickles can build an array of objects from raw addresses."""
    array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array[()] if is_scalar else array


def _ellipsis() -> Any:
    return ...


def _find(module: str, name: str) -> Any:
    """Looks only among what is loaded: `getattr` on a lazy module would import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _may_call(item: Any) -> bool:
    if isinstance(item, type | FunctionType) and _is_value(item):
        return True
    return any(item is allowed for allowed in torch.serialization.get_safe_globals())


@lru_cache(1024)
def _is_value(item: Any) -> bool:
    if _name_of(item) in _VALUES:
        return True
    if not isinstance(item, type):
        return False
    is_named_tuple = issubclass(item, tuple) and (hasattr(item, "_fields") or item.__module__ == "torch.return_types")
    return is_named_tuple or not _BASES.isdisjoint(map(_name_of, item.__mro__))


@lru_cache(1024)
def _may_fill(kind: Any) -> bool:
    """Returns whether an instance may be made from its state alone. The sender must find the class by its name too."""
    is_allowed = dataclasses.is_dataclass(kind) or kind.__module__.startswith(_HOLDERS) or _is_own(kind.__module__)
    return is_allowed and _find(kind.__module__, kind.__qualname__) is kind


def _is_own(module: str) -> bool:
    """Returns whether the module is the user's own code, and no part of Python or of an installed package."""
    has_file = "__file__" in getattr(sys.modules.get(module), "__dict__", {})
    return module == "__main__" or (has_file and UserCode().owns(module))


def _name_of(item: Any) -> str:
    return f"{item.__module__}.{item.__qualname__}"


def _refusal(name: str) -> str:
    return (
        f"{name} is not among the classes that ranks accept from each other; use plain values or a dataclass that "
        "is defined at the top of a module, or allow it on every rank with torch.serialization.add_safe_globals"
    )
