"""Gives embeddings sparse gradients, so that a micro-batch does not fill and add a whole table.

Only on the CPU: a GPU adds a sparse tensor's rows in any order, and a run would not be deterministic.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from phalanx.model.patching import Order, wrap_method
from phalanx.runtime.torch_private import DisableTorchFunction


def use_sparse_gradients(model: nn.Module, undo: ExitStack) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and "weight" in layer._parameters:
            wrap_method(
                layer, "forward", partial(_sparse_lookup, layer, layer.weight), undo, Order.GRADIENT, role="optional"
            )


def _sparse_lookup(
    layer: nn.Embedding, weight: Tensor, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with DisableTorchFunction():
        is_safe = layer.weight is weight and weight.is_cpu and not (weight._backward_hooks or layer.scale_grad_by_freq)
    was_sparse = layer.sparse
    layer.sparse = was_sparse or is_safe
    try:
        return forward(*args, **kwargs)
    finally:
        layer.sparse = was_sparse
