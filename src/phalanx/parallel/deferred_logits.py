"""Logits that are not made whole until an operation needs their values. A cross-entropy does not.

Invariant: logits and their views become one whole tensor, so a write into any of them shows in all.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.errors import UsageError
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    is_alias_of,
    make_wrapper_subclass,
    never_compiled,
    tree_map_only,
)

# Takes the gradient of whole logits and the tensors that they are made from, and returns those tensors' gradients.
Backward = Callable[[Tensor, Sequence[Any]], Sequence[Tensor | None]]
_ELEMENTWISE = frozenset("float to contiguous clone detach tanh mul div __mul__ __rmul__ __truediv__".split())  # noqa: SIM905


class DeferredLogits(Tensor):
    """Has the shape of the whole logits. It holds `local`, which differs from them only along the last dimension."""

    local: Tensor
    _whole: Tensor | None = None
    _whole_grad_fn: object = None  # as it was before any write
    _viewed: "DeferredLogits | None" = None  # the logits whose memory these share
    _take_view: Callable[[Tensor], Tensor]  # makes these logits from `_viewed`

    # What a subclass gives

    def _holding(self, local: Tensor) -> Self:
        """Returns the logits of other positions."""
        raise NotImplementedError

    def _elementwise(self, name: str, call: Callable[[Tensor], Tensor], operands: Sequence[Any]) -> Self | None:
        """Returns the result of a call without other tensors, or None if it needs the whole logits."""
        raise NotImplementedError

    def _cross_entropy(self, target: Tensor, ignore_index: int, reduction: str) -> Tensor | None:
        raise NotImplementedError

    def _compute_whole(self) -> Tensor:
        raise NotImplementedError

    # The tensor

    @classmethod
    def _wrap(cls, classes: int, dtype: torch.dtype, backward: Backward, local: Tensor, *others: Any) -> Self:
        with DisableTorchFunction():
            logits = _Wrap.apply(cls, classes, dtype, backward, local, *others)
        logits.local = local
        return logits

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(logits := args[0], cls) and logits._stays_deferred():
            if function is functional.cross_entropy and _is_plain_loss(*args, **kwargs):
                result = logits._cross_entropy(args[1], kwargs["ignore_index"], kwargs["reduction"])
            else:
                result = logits._apply_locally(name, function, args[1:], kwargs)
            if result is not None:
                return result
        whole_args, whole_kwargs = tree_map_only(cls, cls.made_whole, (tuple(args), kwargs))
        return function(*whole_args, **whole_kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.made_whole().detach(), (tuple(args), kwargs or {}))
        return function(*args, **kwargs)

    def made_whole(self) -> Tensor:
        if self._whole is None:
            with torch.enable_grad():  # later uses may need the gradient
                if self._viewed is None:
                    self._whole = self._compute_whole()
                    self._whole_grad_fn = self._whole.grad_fn
                else:
                    self._whole = self._take_view(self._viewed.made_whole())
        if not torch.is_grad_enabled() and self.grad_fn and self._base_logits()._was_written():
            self.grad_fn.misses_a_write = True  # type: ignore[attr-defined]
        return self._whole

    def _stays_deferred(self) -> bool:
        """Returns False inside a custom autograd function, whose history would go to the wrapper and not to `local`."""
        return self._base_logits()._whole is None and (torch.is_grad_enabled() or not self.requires_grad)

    def _base_logits(self) -> "DeferredLogits":
        return self if self._viewed is None else self._viewed._base_logits()

    def _was_written(self) -> bool:
        return self._whole is not None and self._whole.grad_fn is not self._whole_grad_fn

    def _apply_locally(self, name: str, function: Any, rest: Sequence[Any], kwargs: Any) -> Tensor | None:
        """Applies a call that leaves the last dimension as it is, and else returns None."""

        def call(tensor: Tensor) -> Tensor:
            return function(tensor, *rest, **kwargs)

        local, operands = self.local, [*rest, *kwargs.values()]
        result: DeferredLogits | None = None
        if name in ("view", "reshape") and rest and not kwargs:
            shape = rest[0] if isinstance(rest[0], Sequence) else rest
            if shape[-1] == self.shape[-1]:
                result = self._holding(function(local, (*shape[:-1], local.shape[-1])))
        elif _moves_only_positions(name, local.dim(), rest, kwargs):
            result = self._holding(call(local))
        elif name in _ELEMENTWISE and next(tensors_among(operands), None) is None:
            result = self._elementwise(name, call, operands)
        if result is not None and result is not self and result._is_view_of(self):
            result._viewed, result._take_view = self, call
        return result

    def _is_view_of(self, other: Any) -> bool:
        return is_alias_of(self.local, other.local)


class _Wrap(torch.autograd.Function):
    """Its backward runs only if the logits were passed directly to a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, kind: type, classes: int, dtype: torch.dtype, backward: Backward, *sources: Any) -> Tensor:
        ctx.to_sources, ctx.sources, ctx.misses_a_write = backward, sources, False
        return make_wrapper_subclass(kind, (*sources[0].shape[:-1], classes), dtype=dtype, device=sources[0].device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.misses_a_write:
            raise UsageError(
                "the logits were changed in place and then given to a custom autograd function, whose gradient "
                "would miss the change; give it logits.clone()"
            )
        return None, None, None, None, *ctx.to_sources(grads[0], ctx.sources)


def _moves_only_positions(name: str, dims: int, rest: Sequence[Any], kwargs: Any) -> bool:
    if name == "flatten":
        return kwargs.get("end_dim", rest[1] if rest[1:] else -1) % dims != dims - 1
    if name in ("index_select", "narrow") and rest:
        return rest[0] % dims != dims - 1
    if name != "__getitem__":
        return False
    index = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
    used = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else 1 for i in index)
    reaches_last = used >= dims or any(i is ... for i in index)
    return not reaches_last or (isinstance(index[-1], slice) and index[-1] == slice(None))


def _is_plain_loss(logits: Tensor, target: Tensor, **options: Any) -> bool:
    extras = options["label_smoothing"] or any(options[key] is not None for key in ("weight", "size_average", "reduce"))
    return logits.dim() == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64 and not extras
