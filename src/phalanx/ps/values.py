"""Converts any tensor to and from the flat CPU buffer that is sent, and sums such buffers."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.runtime import native
from phalanx.runtime.buffers import as_bytes
from phalanx.runtime.device import HOST, Copier, Copy

_copier = cache(Copier)


def require_dense(tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{what} needs a tensor, not {type(tensor).__name__}; torch.tensor(value) makes one")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise UsageError(f"{what} needs a dense tensor with values, not a sparse, nested, quantized or meta one")


def wire_dtype(dtype: torch.dtype, *, is_summed: bool) -> torch.dtype:
    """Returns the dtype in which a tensor is sent. Narrow ones are widened, so that an average never overflows."""
    if not is_summed:
        return torch.uint8
    real = dtype.to_real()
    if real in native.TYPE_CODES:
        return real
    return torch.float32 if real.is_floating_point else torch.int64


def flatten(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values in one dimension on the same device, as a view where that is possible."""
    values = tensor.data.resolve_conj().resolve_neg().contiguous()
    if dtype == torch.uint8:
        return as_bytes(values)
    return (torch.view_as_real(values) if values.is_complex() else values).view(-1).to(dtype)


def unflatten(flat: Tensor, like: Tensor) -> Tensor:
    if not like.numel():
        return torch.empty_like(like)
    if flat.dtype == torch.uint8 or like.is_complex():
        return flat.view(like.dtype).view(like.shape)
    return flat.to(like.dtype).view(like.shape)


def to_cpu(flat: Tensor) -> tuple[Tensor, Copy | None]:
    """Copies to the CPU. A copy from a GPU is asynchronous: finish it, and keep `flat` alive until then."""
    if flat.device.type != "cuda":
        return flat.to(HOST), None
    staged = torch.empty_like(flat, device=HOST, pin_memory=True)
    return staged, _copier(flat.device).start(staged, flat)


def sum_terms(terms: Sequence[Tensor], divisor: float) -> Tensor:
    """Sums in the order given, into a new tensor. Floats are divided before they are rounded; integers are not."""
    if len(terms) > 1 and native.serves(HOST):
        total = torch.empty_like(terms[0])
        address, code = native.typed_address(total)
        native.extension.sum(address, [term.data_ptr() for term in terms], code, total.numel(), float(divisor))
        return total
    total = terms[0].to(torch.float32 if terms[0].is_floating_point() and terms[0].itemsize < 4 else terms[0].dtype)
    total = sum(terms[1:], total.clone())
    return (total.div_(divisor) if total.is_floating_point() else total).to(terms[0].dtype)
