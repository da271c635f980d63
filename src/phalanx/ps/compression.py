"""Compresses tensors for the network. Any object with `compress` and `decompress` can be used."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        is_cast = self._dtype and tensor.is_floating_point()
        return tensor.to(self._dtype) if is_cast else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class Compression:
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
