"""Splits the backward pass of linear layers: the input's gradient now, and the weight's when the rank has time.

The weight's gradient is one matmul, whose result is added straight into the gradient's buffer. All other layers keep
their backward in one piece, and so does a layer whose weight is computed, hooked or sent from another stage.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.fusion import matmul_bf16
from phalanx.model.gradient_sinks import behind_collective
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.linear import linear_backward
from phalanx.model.patching import Order, has_own_forward, wrap_method

WeightGradient = tuple[nn.Parameter, Tensor, Tensor]  # a weight, and the two matrices whose product is its gradient


def splittable_layers(modules: Iterable[nn.Module], whole: Collection[nn.Module]) -> list[nn.Module]:
    """Returns the linear layers in `modules`, outside the `whole` ones, that have a weight to train."""
    found = []
    for module in (module for module in modules if module not in whole):
        is_linear = type(module).forward is nn.Linear.forward or is_hugging_face(module, "Conv1D")
        weight = module._parameters.get("weight")
        if is_linear and not has_own_forward(module) and weight is not None and weight.requires_grad:
            found.append(module)
        found += splittable_layers(module.children(), whole)
    return found


class SplitBackward:
    def __init__(
        self, layers: Mapping[nn.Module, str], opened: Collection[str], undo: ExitStack, *, fuses: bool = False
    ) -> None:
        """Wraps the `layers`, which map to their names. One in `opened` is not split: other ranks replay its calls."""
        self._names, self._opened = layers, opened
        self.fuses = fuses  # whether to use our bf16 matmul
        self.active = False  # for a whole step, so that a checkpoint's second run saves what the first did
        self.defer: Callable[[WeightGradient], None] | None = None  # set during the engine's backward
        for layer in layers:
            wrap_method(
                layer, "forward", partial(self._forward, layer, layer.weight), undo, Order.GRADIENT, role="shortcut"
            )

    def _forward(self, layer: Any, weight: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        x = args[0] if len(args) == 1 else None
        if not (self.active and torch.is_grad_enabled() and type(x) is Tensor and _is_dense_without_autocast(x)):
            return forward(*args, **kwargs)
        is_plain_weight = layer.weight is weight and not weight._backward_hooks and weight.requires_grad
        if not is_plain_weight or self._names[layer] in self._opened:
            return forward(x)
        return _SplitLinear.apply(x, weight, layer.bias, forward, not isinstance(layer, nn.Linear), self)


def _is_dense_without_autocast(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and not torch.is_autocast_enabled(x.device.type)


class _SplitLinear(torch.autograd.Function):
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
        def defer(left: Tensor, right: Tensor) -> Tensor | None:
            if ctx.transposed:  # as transformers' Conv1D stores its weight
                left, right = right.T, left.T
            if ctx.split_backward.defer is None:  # the model has called autograd itself
                return left @ right
            hand_over = partial(ctx.split_backward.defer, (ctx.weight, left.detach(), right.detach()))
            if not behind_collective(ctx.next_functions[0], hand_over):
                hand_over()
            return None

        (x,), weight = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            weight = ctx.weight.T if ctx.transposed else ctx.weight.view_as(ctx.weight)  # our matmul takes no Parameter
        matmul = partial(matmul_bf16, fuses=ctx.split_backward.fuses)
        input_grads = linear_backward(
            grads[0], x, weight, needs_bias_grad=ctx.needs_input_grad[2], matmul=matmul, weight_matmul=defer
        )
        return *input_grads, None, None, None
