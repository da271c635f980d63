"""Decides when our kernels can run, and launches them. On the meta device they only allocate their results."""

import math
from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from phalanx.errors import first_line, warn
from phalanx.model.fusion.cuda_selftest import self_test
from phalanx.runtime import native
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    are_functorch_transforms_active,
    init_amx,
    is_any_autocast_enabled,
    is_forward_ad_active,
    is_legacy_batched_tensor,
)


def has_kernels() -> bool:
    return native.extension is not None and native.extension.has_layers


@cache
def lacks_amx_build() -> bool:
    """Whether torch can use AMX and the extension was built without it. Torch then multiplies bf16 much faster."""
    return "amx" not in native.extension.variants() and init_amx()


def are_plain(*tensors: Tensor) -> bool:
    """Whether the tensors are dense, not empty and of one dtype, and no tracer or transform must see the operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_forward_ad_active():
        return False
    first = tensors[0]
    for t in tensors:
        if type(t) is not Tensor or t.layout is not torch.strided or t.is_nested or not t.numel():
            return False
        if t is not first and (t.dtype is not first.dtype or t.device != first.device):
            return False
        # The memory of the first two is not their values, and `is_grads_batched` makes the third.
        if t.is_neg() or t._is_zerotensor() or is_legacy_batched_tensor(t):
            return False
    return not (is_any_autocast_enabled() or are_functorch_transforms_active())


def backward_by_autograd(plain: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return torch.func.vjp(plain, *inputs)[1](grad)


def has_kernel(tensor: Tensor) -> bool:
    """Whether there are kernels for this tensor's dtype and device."""
    if tensor.dtype not in native.KERNEL_TYPES:
        return False
    if tensor.is_cuda:
        return _cuda_kernels(tensor.device) is not None
    return tensor.is_meta or (tensor.is_cpu and has_kernels())


def trial_values(*shape: int) -> Tensor:
    """Returns fixed values of many magnitudes, on which to compare a model's function with a formula."""
    count = math.prod(shape)
    return (torch.arange(count, device="cpu").sin() * torch.logspace(-3, 3, count, device="cpu")).view(shape)


def empty_heads(like: Tensor, device: str | None = None) -> Tensor:
    """Allocates [batch, heads, length, width] with positions before heads in memory, as the projections have it."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=device or like.device)


def launch(kernel: str, like: Tensor, *arguments: object) -> None:
    if like.is_cuda:
        with torch.cuda.device(like.device):
            getattr(_cuda_kernels(like.device), kernel)(*arguments)
    elif not like.is_meta:
        addresses = [each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each for each in arguments]
        getattr(native.extension, kernel)(*addresses, native.TYPE_CODES[like.dtype], torch.get_num_threads())


@cache
def _cuda_kernels(device: torch.device) -> ModuleType | None:
    """Returns the Triton kernels, or None if Triton is absent, lacks a C compiler, or fails on this GPU."""
    try:
        from phalanx.model.fusion import cuda_kernels

        with torch.cuda.device(device), DisableTorchFunction():
            self_test(cuda_kernels, device)
    except Exception as error:
        warn(f"the fused layers' Triton kernels fail here ({first_line(error)}); using torch's slower operations")
        return None
    return cuda_kernels
