"""The one importer of the C++ extension. Without it Phalanx still trains, on torch's update and transport."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import warn

# The numbers of `Type` in native/kernels.h.
TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3, torch.int64: 4}
KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)

extension: Any = None
_fault = ""
_reported = False
try:
    extension = import_module("phalanx._native")
except ImportError as error:
    _fault = "is not built" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"


def serves(device: torch.device) -> bool:
    if device.type == "cpu" and extension is None:
        report_missing()
    return device.type == "cpu" and extension is not None


def typed_address(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), TYPE_CODES[tensor.dtype])


def report_missing(*, quietly: bool = False) -> None:
    """Warns once a process that the extension is missing; `quietly` when another rank gives the warning."""
    global _reported
    if not (_reported or quietly):
        warn(
            f"Phalanx's native extension {_fault or 'is missing on some ranks'}, so CPU training uses torch's slower "
            "update and transport; build it with `pip install -e .` in the checkout (needs a C++ compiler)"
        )
    _reported = True
