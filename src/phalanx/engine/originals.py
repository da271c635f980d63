"""Finds, for one export, what the quantized weights were before they were quantized. Only rank 0 has them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.hf.shadow_copies import shadow_copy
from phalanx.errors import Error
from phalanx.model.huggingface import base_of
from phalanx.parallel.zero import ShardedModel


class Originals:
    def __init__(self, zero: ShardedModel) -> None:
        self._zero = zero
        self.lacking: dict[str, None] = {}  # the names of the 4-bit layers' weights that had none

    def read(self, tensor: Tensor) -> Tensor | None:
        quantized = self._zero.quantized
        if original := quantized.originals.get(tensor):
            return original()
        if not (isinstance(tensor, nn.Parameter) and tensor in quantized.lent):
            return None
        stand_in = self._model.get_parameter(self._zero.names[tensor][0])
        if (files := self._files) and files.holds(stand_in):
            if stand_in in files.codecs:  # the files themselves are quantized
                return None
            if quantized.is_quantized_from(tensor, values := files.read(stand_in, ())):
                return values
        self.lacking[self._zero.names[tensor][0]] = None
        return None

    @cached_property
    def _files(self) -> Pretrained | None:
        """The files from which `from_pretrained` made the 4-bit layers, if they are still on this node."""
        if not (name := getattr(base_of(self._model), "name_or_path", None)):
            return None
        try:
            return Pretrained(self._model, name)
        except Error:
            return None

    @cached_property
    def _model(self) -> nn.Module:
        """The model on the meta device, with the shapes and types that it came with."""
        registry = self._zero.registry

        def as_it_came(tensor: Any) -> Tensor:
            dtype = registry.origins[tensor][1] if tensor in registry.origins else tensor.dtype
            return torch.empty(registry.shapes.get(tensor, tensor.shape), dtype=dtype, device="meta")

        return shadow_copy(registry.model, as_it_came)
