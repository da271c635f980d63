"""Nested values as JSON, with their tensors set aside. Reading one back builds only the types named here."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import UsageError

_MAPPINGS = {"counter": Counter, "dict": dict}  # MultiStepLR keeps a Counter
_SEQUENCES = {"tuple": tuple, "set": set}


def encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `value` as JSON, and adds a copy of each tensor to `tensors`. `where` names the value in errors."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(float(value))}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[key := f"value/{len(tensors)}"] = value.detach().to_dense().to("cpu", copy=True).contiguous()
        return {"tensor" if value.layout == torch.strided else "sparse": key}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, f"a key of {where}", tensors), encode(item, f"{where}[{key!r}]", tensors)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{where}[{index}]", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"set" if isinstance(value, set) else "tuple": items}
    raise UsageError(
        f"{where} is of type {type(value).__name__}; loading a checkpoint runs no code, so it can hold only JSON "
        "values and tensors"
    )


def decode(node: Any, read_tensor: Callable[[str], Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, read_tensor) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "float":
        return float(content)
    if kind in ("tensor", "sparse"):
        return read_tensor(content) if kind == "tensor" else read_tensor(content).to_sparse()
    items = decode(content, read_tensor)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)
