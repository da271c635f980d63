"""ZeRO-3: gives a block its gathered weights as plain tensors for the length of a call, all from one autograd node.

That spares each use of a weight the detour through `ShardedParameter`. Only code that cannot tell the difference gets
them: a block of the libraries' own modules, without hooks, whose first call did not reach for a parameter's `.data`.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.library_blocks import LibraryBlock
from phalanx.model.patching import Order, has_own_forward, is_compiled_by_script, untraced, wrap_method
from phalanx.parallel.zero.gatherer import Gatherer
from phalanx.parallel.zero.parameters import ShardedParameter
from phalanx.runtime.torch_private import (
    BatchNormBase,
    DisableTorchFunctionSubclass,
    are_functorch_transforms_active,
    function_stack_depth,
    is_forward_ad_active,
)


def lend_weights_to_blocks(model: nn.Module, gatherer: Callable[[], Gatherer | None], undo: ExitStack) -> None:
    """`gatherer` is a method that returns the current one. Some blocks are left out.

    A BatchNorm's all-reduce may be due first, and peft's wrapper of a parameter writes to it as it parametrizes it.
    """
    held: Any = weakref.WeakMethod(gatherer)  # or a traceback would keep the buckets after the engine has closed
    for block in () if is_compiled_by_script(model) else find_blocks(model):
        library = LibraryBlock(block)
        is_left_out = any(isinstance(m, BatchNormBase) or is_hugging_face(m, "ParamWrapper") for m in library.parts)
        if library.parts and not (is_left_out or has_own_forward(block)):
            wrapper = partial(_BlockWeights(library).call, lambda: held()())
            wrap_method(block, "forward", wrapper, undo, Order.BLOCK_WEIGHTS, role="optional", in_graph=untraced)


class _ReadAll(torch.autograd.Function):
    """The gathered values of parameters; each one's gradient is its parameter's."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """The last argument is the list of values, and those before it are the parameters."""
        ctx.set_materialize_grads(False)
        ctx.is_identity = True  # for `find_sink`
        return tuple(arguments[-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *grads, None


class _BlockWeights:
    def __init__(self, library: LibraryBlock) -> None:
        self._library = library
        self._gatherer: Any = None  # the proxy, which is reused, of that of the first call
        self._parameters: list[nn.Parameter] = []  # none if the block must get the parameters themselves
        self._places: list[tuple[dict[str, Any], str, int]] = []  # where the modules hold them, with their numbers

    def call(self, current: Callable[[], Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or current() is None:
            return forward(*args, **kwargs)
        gatherer: Any = weakref.proxy(current())
        if gatherer is not self._gatherer:
            return self._first_call(gatherer, partial(forward, *args, **kwargs))
        values = self._read(gatherer) if self._parameters and self._may_lend() else None
        if values is None:
            return forward(*args, **kwargs)
        for table, key, number in self._places:
            table[key] = values[number]
        try:
            output = forward(*args, **kwargs)
        finally:
            for table, key, number in self._places:
                table[key] = self._parameters[number]
        gatherer.check_unchanged()
        return output

    def _first_call(self, gatherer: Gatherer, forward: Callable[[], Any]) -> Any:
        uses, output = ShardedParameter.uses_of_data, forward()
        tables = (part._parameters for part in self._library.parts)
        held = [
            (table, key, value)
            for table in tables
            for key, value in table.items()
            if value is not None and gatherer.unit_of(value) is not None
        ]
        parameters = list(dict.fromkeys(parameter for _, _, parameter in held))
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self._gatherer, self._places = gatherer, [(table, key, numbers[parameter]) for table, key, parameter in held]
        is_one_unit = len(set(map(gatherer.unit_of, parameters))) == 1
        self._parameters = parameters if is_one_unit and uses == ShardedParameter.uses_of_data else []
        return output

    def _may_lend(self) -> bool:
        if function_stack_depth() or are_functorch_transforms_active() or is_forward_ad_active():
            return False
        parameters = self._parameters
        for table, key, number in self._places:
            if table.get(key) is not parameters[number]:
                return False
        return isinstance(parameters[0], ShardedParameter) and self._library.is_untouched()

    def _read(self, gatherer: Gatherer) -> Sequence[Tensor] | None:
        """Returns None if a parameter has a gradient hook, which would be called even if the block did not use it."""
        parameters = self._parameters
        with DisableTorchFunctionSubclass():
            if any([parameter._backward_hooks for parameter in parameters]):
                return None
            trained = [number for number, parameter in enumerate(parameters) if parameter.requires_grad]
        values = gatherer.stored_together(parameters)
        if trained and torch.is_grad_enabled():
            read = _ReadAll.apply(*[parameters[number] for number in trained], [values[number] for number in trained])
            for number, value in zip(trained, read, strict=True):
                values[number] = value
        return values
