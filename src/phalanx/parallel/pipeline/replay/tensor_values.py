"""Notices and undoes writes into the tensors that a model keeps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from phalanx.runtime.buffers import bytes_to_read, overwrite
from phalanx.runtime.torch_private import DisableTorchFunction


class TensorValues:
    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        for tensor in tensors:
            self.keep(tensor)

    def keep(self, tensor: Any) -> None:
        """Copies a tensor if it can hold state. No parameter can, and nothing from a graph or from another stage."""
        if type(tensor) is Tensor and id(tensor) not in self._kept:
            with DisableTorchFunction():
                if not (tensor.requires_grad or tensor.is_meta or tensor.is_quantized or tensor.is_nested):
                    self._kept[id(tensor)] = tensor, tensor.clone()

    def restore(self) -> set[int]:
        """Writes the copies back, and returns the ids of the tensors that had changed."""
        with DisableTorchFunction():  # a tracing run must not take this for the model's own use
            changed = [(tensor, value) for tensor, value in self._kept.values() if not is_equal(tensor, value)]
            for tensor, value in changed:
                overwrite(tensor, value.clone())
        return {id(tensor) for tensor, _ in changed}


def is_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.equal(_bytes(one), _bytes(other))


def _bytes(tensor: Tensor) -> Tensor:
    return bytes_to_read(tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values())
