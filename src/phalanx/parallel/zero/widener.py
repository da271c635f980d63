"""Widens a quantized weight whenever it is read, and keeps nothing of that for backward.

A linear layer widens its weight again in its own backward. For any other use, autograd is handed a reference in place
of the widened tensor, as it is for a gathered one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn import functional

from phalanx.errors import UsageError
from phalanx.model.fusion import matmul_bf16
from phalanx.model.linear import linear_backward
from phalanx.model.quantization import BlockCodec
from phalanx.parallel.zero.activation_offload import SavedTensor
from phalanx.runtime.device import current_stream
from phalanx.runtime.torch_private import (
    are_functorch_transforms_active,
    is_forward_ad_active,
    temporarily_clear_interpreter_stack,
)


class Widener:
    def __init__(
        self,
        codecs: Mapping[nn.Parameter, BlockCodec],
        dtypes: Mapping[nn.Parameter, torch.dtype],
        names: Mapping[nn.Parameter, str],
        fields: Callable[[nn.Parameter], Mapping[str, Tensor]],
    ) -> None:
        """`fields` returns the parts of this rank's packed form of a weight, which ZeRO-3 all-gathers first."""
        self._codecs, self._dtypes, self._names, self._fields = codecs, dtypes, names, fields
        # How to make each wide tensor again, unless it has been written to since this version.
        self._recipes: WeakKeyDictionary[UntypedStorage, tuple[Callable[[], Tensor], int]] = WeakKeyDictionary()
        # One module's experts stay widened until another weight is read, since a loop reads them once for each expert.
        self._experts: dict[object, Tensor] = {}
        self._experts_of: tuple[str, Any] | None = None  # the module's name, and the stream
        # What was handed out last, without its memory: it only shares the version, by which a write is noticed.
        self._lent: dict[nn.Parameter, tuple[Tensor, int]] = {}
        self._latest: nn.Parameter | None = None

    def read(self, parameter: nn.Parameter) -> Tensor:
        self._check(parameter)
        if are_functorch_transforms_active():  # to which a captured parameter is a constant from outside
            with temporarily_clear_interpreter_stack():
                return self._lend(parameter)
        return self._lend(parameter)

    def linear(self, function: Any, x: Tensor, weight: nn.Parameter, bias: Tensor | None = None) -> Tensor:
        """Runs `functional.linear`, or the fused layer that stands for it."""
        is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested and weight.dim() == 2
        if not is_plain or are_functorch_transforms_active() or is_forward_ad_active():
            return function(x, self.read(weight), bias)
        return _WideningLinear.apply(x, None if bias is None else bias.view_as(bias), function, self, weight)

    def add_product(self, weight: nn.Parameter, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
        """Runs `baddbmm`, with which peft adds an adapter to experts. Backward computes the sum again."""
        total = torch.baddbmm(self.read(weight), left, right, **factors)
        if torch.is_grad_enabled() and type(total) is Tensor and not are_functorch_transforms_active():
            operands = left.detach().clone(), right.detach().clone()  # under ZeRO-3 they are views of a whole unit

            def add_again() -> Tensor:
                with torch.autocast(operands[0].device.type, enabled=False):
                    return torch.baddbmm(self.widen(weight), *operands, **factors)

            if total.dtype == left.dtype == right.dtype == self._dtypes[weight]:  # or else autocast has had a part
                self._recipes[total.untyped_storage()] = partial(self._made, weight, add_again, add_again), 0
        return total

    def save(self, save_other: Callable[[Tensor], SavedTensor], tensor: Tensor) -> Any:
        if type(tensor) is not Tensor and tensor in self._codecs:  # saved by a custom autograd function
            tensor = self.read(tensor)  # type: ignore[arg-type]
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        make, version = self._recipes.get(tensor.untyped_storage(), (None, 0)) if is_dense else (None, 0)
        if make and tensor._version == version:
            return _Reference(make, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))
        return save_other(tensor)

    def after_read(self) -> None:
        if self._latest is not None:
            self._check(self._latest)

    def release(self) -> None:
        self._experts = {}
        for parameter in list(self._lent):
            self._check(parameter)
        self._lent.clear()

    def widen(self, parameter: nn.Parameter) -> Tensor:
        def decode() -> Tensor:
            return self._codecs[parameter].decode_fields(self._fields(parameter), self._dtypes[parameter])

        return self._made(parameter, parameter, decode)

    def _made(self, parameter: nn.Parameter, key: object, make: Callable[[], Tensor]) -> Tensor:
        """Returns a wide tensor that is made from `parameter`. If that holds experts, it is kept under `key`."""
        with torch.inference_mode(False), torch.no_grad():
            if len(self._codecs[parameter].shape) == 2:
                self._experts = {}
                return make()
            owner = self._names[parameter].rpartition(".")[0], current_stream(parameter.device)
            if owner != self._experts_of:
                self._experts, self._experts_of = {}, owner
            if key not in self._experts:
                self._experts[key] = make()
            return self._experts[key]

    def _lend(self, parameter: nn.Parameter) -> Tensor:
        widened = self.widen(parameter)
        self._recipes[widened.untyped_storage()] = partial(self.widen, parameter), widened._version
        self._latest = parameter
        with torch.inference_mode(False):
            witness = widened.detach()
            witness.data = witness.new_empty(0)
        self._lent[parameter] = witness, witness._version
        return widened.detach()

    def _check(self, parameter: nn.Parameter) -> None:
        if (lent := self._lent.get(parameter)) and lent[0]._version != lent[1]:
            del self._lent[parameter]
            self._experts = {}
            raise UsageError(
                f"{self._names[parameter]} is quantized, so a change in place would be lost; use "
                "engine.load_state_dict(), or engine.export(merge=True) to merge an adapter"
            )


@dataclass(slots=True)
class _Reference:
    make: Callable[[], Tensor]
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # offset, shape, strides

    def open(self) -> Tensor:
        widened = self.make()
        return widened.new_empty(0, dtype=self.dtype).set_(widened.untyped_storage(), *self.geometry)


class _WideningLinear(torch.autograd.Function):
    """Saves no tensor, so that a block's recomputation does not hold all its widened weights either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, function: Any, widener: Widener, weight: Any) -> Tensor:
        ctx.widener, ctx.weight, ctx.is_fused = widener, weight, function is not functional.linear
        return function(x, widener.widen(weight), bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs_x_grad, needs_bias_grad = ctx.needs_input_grad[:2]
        weight = ctx.widener.widen(ctx.weight).to(grads[0].dtype) if needs_x_grad else None  # as autocast had it
        matmul = matmul_bf16 if ctx.is_fused else torch.mm
        x_grad, _, bias_grad = linear_backward(grads[0], None, weight, needs_bias_grad=needs_bias_grad, matmul=matmul)
        return x_grad, bias_grad, None, None, None
