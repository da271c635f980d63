"""Widens a quantized weight whenever it is read, and keeps nothing of that for backward.

A linear layer widens its weight again in its own backward. For any other use, autograd is handed a reference in place
of the widened tensor, as it is for a gathered one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
        packed: Callable[[nn.Parameter], Tensor],
    ) -> None:
        """`packed` returns this rank's packed form of a weight, which ZeRO-3 all-gathers first."""
        self._codecs, self._dtypes, self._names, self._packed = codecs, dtypes, names, packed
        self._sources: WeakKeyDictionary[UntypedStorage, nn.Parameter] = WeakKeyDictionary()
        # One module's experts stay widened until another weight is read, since a loop reads them once for each expert.
        self._experts: dict[nn.Parameter, Tensor] = {}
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

    def save(self, save_other: Callable[[Tensor], SavedTensor], tensor: Tensor) -> Any:
        if type(tensor) is not Tensor and tensor in self._codecs:  # saved by a custom autograd function
            tensor = self.read(tensor)  # type: ignore[arg-type]
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if is_dense and (parameter := self._sources.get(tensor.untyped_storage())) is not None:
            return _Reference(self, parameter, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))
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
        codec = self._codecs[parameter]
        with torch.inference_mode(False), torch.no_grad():
            packed = self._packed(parameter)
            if len(codec.shape) == 2:
                self._experts = {}
                return codec.decode(packed, self._dtypes[parameter])
            if (
                owner := (self._names[parameter].rpartition(".")[0], current_stream(packed.device))
            ) != self._experts_of:
                self._experts, self._experts_of = {}, owner
            if parameter not in self._experts:
                self._experts[parameter] = codec.decode(packed, self._dtypes[parameter])
            return self._experts[parameter]

    def _lend(self, parameter: nn.Parameter) -> Tensor:
        widened = self.widen(parameter)
        self._sources[widened.untyped_storage()] = self._latest = parameter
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
    widener: Widener
    parameter: nn.Parameter
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # offset, shape, strides

    def open(self) -> Tensor:
        widened = self.widener.widen(self.parameter)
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
