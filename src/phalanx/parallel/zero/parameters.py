"""What a model's parameters become while an engine holds them.

The objects stay the same, so ties, optimizers and references in the script stay valid. Only their class
changes, and it changes back when the engine closes.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.swa_utils import AveragedModel

from phalanx.errors import ElsewhereError, UsageError
from phalanx.model.tensor_calls import METADATA, name_of
from phalanx.runtime.torch_private import (
    DisableTorchFunctionSubclass,
    make_subclass,
    no_dispatch,
    swap_tensor_impl,
    throw_on_mutable_data_ptr,
    tree_map_only,
)

_MOVED = "the engine owns this parameter's storage; set `device` and `precision` in its config, not on the model"
NO_ACCUMULATION = "cannot have a post-accumulate hook, since the engine takes its gradient first; use register_hook"

_METADATA = METADATA | {"requires_grad_", "register_hook", "backward"}
_CONVERSIONS = frozenset(["to", "cpu", "cuda", "float", "bfloat16", "half"])


def changes_nothing(name: str, function: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether this call is a part of a harmless `model.to(engine.device)`, and would return its tensor as it is."""
    if name == "data":
        return len(args) == 2 and args[0] is args[1]
    if name not in _CONVERSIONS:
        return False
    with DisableTorchFunctionSubclass():
        probe = torch.empty([0] * args[0].dim() or [0], dtype=args[0].dtype, device=args[0].device)
        return function(probe, *args[1:], **(kwargs or {})) is probe and "memory_format" not in (kwargs or {})


class ManagedParameter(nn.Parameter):
    """A parameter that belongs to an open engine. A copy or a moving average of it is made of its master weights."""

    master_copy: ClassVar[Callable[..., Tensor]]

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        values = type(self).master_copy(self, for_new_module=True)
        return memo.setdefault(id(self), nn.Parameter(values, self.requires_grad))

    def detach(self) -> Tensor:
        """`AveragedModel` has no hook for where its values come from, so it is recognised as the caller."""
        if (caller := sys._getframe(1)).f_code is not AveragedModel.update_parameters.__code__:
            return Tensor.detach(self)
        return type(self).master_copy(self, for_new_module=False).to(caller.f_locals.get("p_averaged", self).dtype)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        raise UsageError(f"a parameter {NO_ACCUMULATION}")


class WholeParameter(ManagedParameter):
    """Stages 0 to 2: an ordinary parameter, except that the engine learns of edits through `.data`."""

    on_touch: ClassVar[Callable[[nn.Parameter], None]]

    @property
    def data(self) -> Tensor:
        type(self).on_touch(self)
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UsageError(_MOVED)
        type(self).on_touch(self)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class ShardedParameter(ManagedParameter):
    """Stage 3: a parameter without values. Any operation on it runs on the gathered tensor instead.

    It therefore does not matter which module, or which line of the script, reads it.
    """

    read: ClassVar[Callable[[nn.Parameter], Tensor]]
    check_unchanged: ClassVar[Callable[[], None]]
    uses_of_data = 0  # on a plain tensor in its place, a write through `.data` would go unnoticed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name in _METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if name == "data":
            ShardedParameter.uses_of_data += 1
        if function is torch.autograd.grad:
            return cls._gradients(*args, **kwargs)
        if changes_nothing(name, function, args, kwargs):
            return args[0]
        if name == "data":
            if function.__name__ == "__set__":
                raise UsageError(_MOVED)
            function = Tensor.detach  # unlike `.data`, it lets a write be noticed
        keywords = {key: cls._gathered(value) for key, value in kwargs.items()} if kwargs else {}
        result = function(*map(cls._gathered, args), **keywords)
        cls.check_unchanged()
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves what bypasses `__torch_function__`: TorchScript, torch.func, `torch.tensor` and C++ extensions.

        Autograd has already recorded the call, with the parameter itself as its input.
        """
        if function is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:  # as a new parametrization does
            return args[0]
        for argument, value in zip(function._schema.arguments, args, strict=False):
            if isinstance(value, ShardedParameter) and argument.alias_info and argument.alias_info.is_write:
                raise UsageError("native code changed a parameter in place, which ZeRO-3 would lose; use zero.stage 2")
        with torch.no_grad():
            args, kwargs = tree_map_only(ShardedParameter, lambda each: type(each).read(each), (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def _gradients(cls, outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[Tensor | None, ...]:
        """Serves `autograd.grad` from each parameter's own node, since a newly gathered tensor is in no graph."""
        with DisableTorchFunctionSubclass():
            edges = [get_gradient_edge(each) if isinstance(each, ShardedParameter) else each for each in inputs]
        materializes = options.pop("materialize_grads", False)  # torch cannot do that for a node
        grads = torch.autograd.grad(cls._gathered(outputs), edges, **options)
        return tuple(
            torch.zeros(each.shape, dtype=each.dtype, device=each.device) if grad is None and materializes else grad
            for each, grad in zip(inputs, grads, strict=True)
        )

    @classmethod
    def _gathered(cls, value: Any) -> Any:
        if type(value) is cls:
            return cls.read(value)
        if isinstance(value, (list, tuple)) and any(isinstance(item, (cls, list, tuple)) for item in value):
            return (list if isinstance(value, list) else tuple)(map(cls._gathered, value))
        return value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter(shape={tuple(self.shape)}, dtype={self.dtype}, sharded by ZeRO-3)"

    @staticmethod
    def master_copy(*_: Any, **__: Any) -> Tensor:
        raise UsageError(
            "this rank does not hold the model's weights, so it cannot copy them; use engine.full_state_dict()"
        )

    def __reduce_ex__(self, _: Any) -> Any:
        raise UsageError("a model under ZeRO-3 or a pipeline cannot be pickled; use engine.full_state_dict()")


class QuantizedParameter(ShardedParameter):
    """At any stage: a frozen parameter that is stored in 4 or 8 bits. An operation on it runs on a widened copy."""

    linear: ClassVar[Callable[..., Tensor]]
    add_product: ClassVar[Callable[..., Tensor]]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name == "linear" and len(args) > 1 and type(args[1]) is cls:
            return cls.linear(function, *args, **(kwargs or {}))
        if name == "baddbmm" and len(args) == 3 and type(args[0]) is cls and "out" not in (kwargs or {}):
            return cls.add_product(*args, **(kwargs or {}))
        if name == "data_ptr":  # the widened copy would be freed at once
            raise UsageError("a quantized weight has no memory for native code to read; pass `weight.clone()`")
        if name == "data" and function.__name__ == "__set__" and args[0] is not args[1]:
            raise UsageError("a quantized weight cannot be assigned to; use engine.load_state_dict()")
        return super().__torch_function__(function, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter(shape={tuple(self.shape)}, dtype={self.dtype}, quantized)"

    def __reduce_ex__(self, _: Any) -> Any:
        raise UsageError("a model with quantized weights cannot be pickled; use engine.export()")


class RemoteParameter(ShardedParameter):
    """A parameter of another pipeline rank's stage."""

    @staticmethod
    def read(parameter: nn.Parameter) -> Tensor:  # type: ignore[override]
        raise ElsewhereError(
            f"a parameter of shape {tuple(parameter.shape)} belongs to a pipeline stage on another rank; "
            "use the engine's train_step, eval_step, predict or full_state_dict"
        )

    @staticmethod
    def check_unchanged() -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter(shape={tuple(self.shape)}, dtype={self.dtype}, on another pipeline stage)"


class UninitializedShard(ShardedParameter):
    """While `init` runs: a parameter that is read as a whole tensor on the CPU, and may be written."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name in ("device", "is_cpu", "is_cuda", "is_meta"):
            return getattr(torch.empty(0, device="cpu"), name)
        if name == "data" and function.__name__ == "__set__":
            return cls.read(args[0]).copy_(args[1])
        if name in _CONVERSIONS:
            return function(*map(cls._gathered, args), **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)


class EmptyParameter(nn.Parameter):
    """A `ShardedParameter` to be. It is a new tensor, since only a new one can ask for Python's dispatch."""

    @classmethod
    def like(cls, parameter: Tensor, dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> Tensor:
        values = storageless_like(torch.empty(shape, device="meta"), dtype, device)
        throw_on_mutable_data_ptr(values)
        return make_subclass(cls, values, parameter.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with no_dispatch():
            return function(*args, **(kwargs or {}))


def exchange(parameter: nn.Parameter, other: Tensor) -> None:
    """Swaps the two objects' tensors and classes. The parameter keeps its gradient hooks."""
    with DisableTorchFunctionSubclass():
        hooks = parameter._backward_hooks
        swap_tensor_impl(parameter, other)
        parameter.__class__, other.__class__ = type(other), type(parameter)  # type: ignore[assignment]
        if hooks is not None:
            parameter._backward_hooks = hooks


class GradientGuard(Tensor):
    """Stands in `.grad`. Were that None, clipping by hand would do nothing and say nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if changes_nothing(name := name_of(function), function, args, kwargs):
            return args[0]
        if name not in _METADATA:
            raise UsageError(
                "the engine holds the gradients, so `.grad` cannot be used: set `clip_grad_norm` in the config to "
                "clip, read `grad_norm` from the step's result (under Trainer, from its logs), and discard with "
                "engine.zero_grad()"
            )
        with DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return "<gradient held by the Phalanx engine>"


def storageless_like(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor of this shape with one element of storage, which is NaN."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(like.shape)
