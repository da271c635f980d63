"""Runs linear layers that read the same input as one: a query, a key and a value, or a gate and an up projection.

Their weights lie end to end in ZeRO's bucket, and so do their gradients, so neither is copied. The first layer that its
module calls computes all the outputs, and the others return theirs.
"""

import dis
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from phalanx.model import gradient_sinks
from phalanx.model.fusion.dispatch import are_plain
from phalanx.model.fusion.matmul import linear, matmul_bf16, project
from phalanx.model.linear import joined_rows
from phalanx.model.observers import is_unobserved

Call = Callable[..., Any]
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


@dataclass(slots=True)
class _Results:
    """What one call of the module has computed ahead."""

    x: Tensor | None = None
    version: int = 0
    outputs: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by layer, after the weight that they are of
    packed: Tensor | None = None


class Projections:
    def __init__(self, layers: Sequence[Any], *, packs: bool) -> None:
        """If it `packs`, the outputs are views of one matmul's result. Otherwise only backward's matmuls are shared."""
        self.layers, self._packs = layers, packs
        self._results: _Results | None = None

    def around(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the layers' module, so that no output outlives its call."""
        outer, self._results = self._results, _Results()
        try:
            return forward(*args, **kwargs)
        finally:
            self._results = outer

    def call(self, index: int, alone: Call, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps a layer, which runs `alone` whenever it cannot run with the others."""
        results = self._results
        if results and len(args) == 1 and not kwargs and type(x := args[0]) is Tensor and torch.is_grad_enabled():
            if results.x is None:
                self._compute(x, results)
            weight, output = results.outputs.pop(index, (None, None))
            if weight is self.layers[index].weight and results.x is x and results.version == x._version:
                return output
        return alone(forward, *args, **kwargs)

    def packed(self, outputs: Sequence[Tensor]) -> Tensor | None:
        """Returns the tensor of which these outputs of the layers are the parts, if there is one."""
        packed = self._results.packed if self._results else None
        return packed if packed is not None and all(output._base is packed for output in outputs) else None

    def _compute(self, x: Tensor, results: _Results) -> None:
        results.x = x
        if x.is_inference() or not all(layer.bias is None and is_unobserved(layer) for layer in self.layers):
            return
        results.version, weights = x._version, [layer.weight for layer in self.layers]
        outputs = linears(x, self._packs, *weights)
        if len(outputs) == 1:
            results.packed, width = outputs[0], outputs[0].shape[-1] // 2
            outputs = outputs[0][..., :width], outputs[0][..., width:]
        results.outputs = dict(enumerate(zip(weights, outputs, strict=True)))


def find_projections(module: nn.Module, names: Sequence[str]) -> Projections | None:
    """Returns None unless the module's code calls all these layers on one variable, and they are worth joining."""
    layers: dict[str, Any] = {name: layer for name, layer in module.named_children() if name in names}
    if len(layers) < len(names) or not _calls_on_one_variable(type(module).forward, tuple(names)):
        return None
    if not all(type(each) is nn.Linear and each.bias is None and each.weight.requires_grad for each in layers.values()):
        return None
    if sum(layer.weight.numel() for layer in layers.values()) < gradient_sinks.MIN_ELEMENTS:
        return None
    return Projections(list(layers.values()), packs=tuple(layers) == GATE_UP)


@cache
def _calls_on_one_variable(forward: Call, names: tuple[str, ...]) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    steps = pairwise(dis.get_instructions(code)) if code and str(forward.__module__).startswith("transformers.") else ()
    calls = [(step.argval, after.argval) for step, after in steps if step.argval in names]
    return sorted(name for name, _ in calls) == sorted(names) and len({variable for _, variable in calls}) == 1


@wrap_torch_function(lambda x, packs, *weights: (x, *weights))
def linears(x: Tensor, packs: bool, *weights: Tensor) -> tuple[Tensor, ...]:
    """Returns `x @ weight.T` for each weight. If it `packs`, it may return two equal halves as one tensor."""
    views = [weight.view_as(weight) for weight in weights]  # ZeRO-3 all-gathers them here
    fits = x.dim() > 1 and are_plain(x, *views) and all(view.requires_grad for view in views)
    if fits and views[0].shape[1:] == x.shape[-1:] and (joined := joined_rows(views)) is not None:
        return _Linears.apply(x, [joined] if packs and len(joined) == 2 * len(views[0]) else None, *views)
    return tuple(linear(x, weight, None) for weight in weights)


class _Linears(torch.autograd.Function):
    """Each weight is a view of a layer's whole weight, which nobody else has. `packed` holds all of them as one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: list[Tensor] | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *weights if ctx.needs_input_grad[0] else ())
        ctx.rows = [len(weight) for weight in weights]
        return tuple(project(x, weight, None) for weight in packed or weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        given = [grad for grad in grads if grad is not None]
        used = [index for index in range(len(ctx.rows)) if grads[index % len(grads)] is not None]
        results: list[Tensor | None] = [None] * (2 + len(ctx.rows))
        if not given:
            return tuple(results)
        grad = (torch.cat(given, -1) if given[1:] else given[0]).flatten(0, -2)
        if weights:
            weights = [weights[index] for index in used]
            joined = None if torch.is_grad_enabled() else joined_rows(weights)
            results[0] = matmul_bf16(grad, torch.cat(weights) if joined is None else joined).view(x.shape)
        edges, inputs = ctx.next_functions, x.flatten(0, -2)
        sinks = [sink for index in used if (sink := gradient_sinks.find_sink(edges[1 + index][0].next_functions[0]))]
        if len(sinks) == len(used) and are_plain(grad, x):
            gradient_sinks.deliver(sinks, edges[0], grad.T, inputs)
        else:
            parts = matmul_bf16(grad.T, inputs).split([ctx.rows[index] for index in used])
            for index, part in zip(used, parts, strict=True):
                results[2 + index] = part
        return tuple(results)
