"""Splits the backward pass of linear layers: the input's gradient now, and the weight's when the rank has time.

The weight's gradient is one product of two tensors, which is added straight into the gradient's buffer. All other
layers keep their backward whole, and so does a layer whose weight is computed, hooked or borrowed.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, has_own_forward, wrap_method

WeightGradient = tuple[nn.Parameter, Tensor, Tensor]  # a weight, and the two matrices whose product is its gradient


def splittable_layers(modules: Iterable[nn.Module], whole: Collection[nn.Module]) -> list[nn.Module]:
    """The layers in `modules`, outside the `whole` ones, that have a weight to train."""
    found = []
    for module in (module for module in modules if module not in whole):
        linear = type(module).forward is nn.Linear.forward or is_hugging_face(module, "Conv1D")
        weight = module._parameters.get("weight")
        if linear and not has_own_forward(module) and weight is not None and weight.requires_grad:
            found.append(module)
        found += splittable_layers(module.children(), whole)
    return found


class SplitBackward:
    def __init__(self, layers: Mapping[nn.Module, str], opened: Collection[str], undo: ExitStack) -> None:
        """An `opened` layer stays whole, since other ranks replay its calls."""
        self._names, self._opened = layers, opened
        self.active = False  # for a whole step, so that a checkpoint's second run saves what the first did
        self.take: Callable[[WeightGradient], None] | None = None  # set during the engine's backward
        for layer in layers:
            wrap_method(
                layer, "forward", partial(self._forward, layer, layer.weight), undo, Order.GRADIENT, role="shortcut"
            )

    def _forward(self, layer: Any, weight: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        plain = len(args) == 1 and type(args[0]) is Tensor and args[0].layout == torch.strided and not args[0].is_nested
        if not (self.active and plain and torch.is_grad_enabled()) or torch.is_autocast_enabled(args[0].device.type):
            return forward(*args, **kwargs)
        if (
            layer.weight is not weight
            or weight._backward_hooks
            or not weight.requires_grad
            or self._names[layer] in self._opened
        ):
            return forward(*args)
        return _Linear.apply(args[0], weight, layer.bias, forward, not isinstance(layer, nn.Linear), self)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        forward: Any,
        transposed: bool,
        split_backward: SplitBackward,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.transposed, ctx.split_backward = weight, transposed, split_backward
        return forward(x).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, take = ctx.saved_tensors, ctx.weight, ctx.split_backward.take
        rows, grad = x.reshape(-1, x.shape[-1]), grads[0].reshape(-1, grads[0].shape[-1])
        for_x = (grad @ (weight.T if ctx.transposed else weight)).view(x.shape) if ctx.needs_input_grad[0] else None
        for_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        left, right = (rows.T, grad) if ctx.transposed else (grad.T, rows)
        if take is None:  # the model's own call of autograd
            return for_x, left @ right, for_bias, None, None, None
        take((weight, left.detach(), right.detach()))
        return for_x, None, for_bias, None, None, None
