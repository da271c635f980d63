"""Tells apart the calls that torch hands to a `__torch_function__`."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, autograd

# What can be asked of a tensor without its values.
METADATA = frozenset(
    """shape dtype device layout ndim itemsize nbytes names requires_grad grad grad_fn is_leaf
    retains_grad is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    _version _backward_hooks _post_accumulate_grad_hooks size dim ndimension numel nelement element_size get_device
    is_floating_point is_complex __len__ __dir__ __hash__ _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)


def name_of(function: Any) -> str:
    """Returns a function's name. A property's getter and setter have the property's name."""
    name = "autograd.grad" if function is autograd.grad else getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def is_called_by_engine() -> bool:
    """Whether the call that a `__torch_function__` is handling comes from Phalanx, and not from the script's code."""
    frame: Any = sys._getframe(1)
    is_engine = False
    while frame and (package := _package_of(frame)) in ("torch", "phalanx"):
        # What lies inside the outermost handler only passes the call on, as does a parameter's own `data`.
        is_engine = frame.f_code.co_name not in ("__torch_function__", "data") and (is_engine or package == "phalanx")
        frame = frame.f_back
    return is_engine


def _package_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)
