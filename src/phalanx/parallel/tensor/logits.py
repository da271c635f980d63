"""Logits that stay sharded by vocabulary until an operation needs all of them.

Invariant: logits and their views are all-gathered as one tensor, so a write into any of them shows in all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from phalanx.distributed.layout import even_run
from phalanx.errors import UsageError
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.parallel.tensor.collectives import gather_from_tp
from phalanx.parallel.tensor.vocabulary import VocabParallelCrossEntropy, VocabShard
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    assert_async,
    is_alias_of,
    make_wrapper_subclass,
    tree_map_only,
)

_ELEMENTWISE = frozenset("float to contiguous clone detach tanh mul div __mul__ __rmul__ __truediv__".split())  # noqa: SIM905


class VocabParallelLogits(Tensor):
    """Has the shape of the full logits. What a loss usually does to them stays local; the rest all-gathers them."""

    local: Tensor
    vocabulary: VocabShard
    gathered: Tensor | None = None
    gathered_grad_fn: object = None  # as it was before any write
    viewed: "VocabParallelLogits | None" = None  # the logits whose memory these share
    take_view: Callable[[Tensor], Tensor]  # makes these logits from `viewed`

    @staticmethod
    def of(local: Tensor, vocabulary: VocabShard) -> "VocabParallelLogits":
        with DisableTorchFunction():
            logits = _Wrap.apply(local, vocabulary)
        logits.local, logits.vocabulary = local, vocabulary
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(logits := args[0], cls) and logits._stays_split():
            if function is functional.cross_entropy and _is_plain_loss(*args, **kwargs):
                return _cross_entropy(logits, args[1], kwargs["ignore_index"], kwargs["reduction"])
            if (local := _apply_locally(logits, name, function, args[1:], kwargs)) is not None:
                result = cls.of(local, logits.vocabulary)
                if is_alias_of(local, logits.local):
                    result.viewed, result.take_view = logits, lambda full: function(full, *args[1:], **kwargs)
                return result
        full_args, full_kwargs = tree_map_only(cls, cls._gather, (tuple(args), kwargs))
        return function(*full_args, **full_kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits._gather().detach(), (tuple(args), kwargs or {}))
        return function(*args, **kwargs)

    def _stays_split(self) -> bool:
        """Returns False inside a custom autograd function, whose history would go to the wrapper and not the shard."""
        return self._base_logits().gathered is None and (torch.is_grad_enabled() or not self.local.requires_grad)

    def _base_logits(self) -> "VocabParallelLogits":
        return self if self.viewed is None else self.viewed._base_logits()

    def _gather(self) -> Tensor:
        if self.gathered is None:
            with torch.enable_grad():  # later uses may need the gradient
                if self.viewed is None:
                    self.gathered = gather_from_tp(self.local, self.vocabulary.group, -1, self.vocabulary.size)
                    self.gathered_grad_fn = self.gathered.grad_fn
                else:
                    self.gathered = self.take_view(self.viewed._gather())
        if not torch.is_grad_enabled() and self.grad_fn and self._base_logits()._was_written():
            self.grad_fn.misses_a_write = True  # type: ignore[attr-defined]
        return self.gathered

    def _was_written(self) -> bool:
        return self.gathered is not None and self.gathered.grad_fn is not self.gathered_grad_fn


class _Wrap(torch.autograd.Function):
    """Wraps a shard. Its backward runs only if the logits were passed directly to a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, vocabulary: VocabShard) -> Tensor:
        ctx.shard_range = even_run(vocabulary.size, vocabulary.group.size, vocabulary.group.rank)
        ctx.misses_a_write = False
        shape = (*local.shape[:-1], vocabulary.size)
        return make_wrapper_subclass(VocabParallelLogits, shape, dtype=local.dtype, device=local.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        if ctx.misses_a_write:
            raise UsageError(
                "split logits were changed in place and then given to a custom autograd function, whose gradient "
                "would miss the change; give it logits.clone()"
            )
        return grads[0].narrow(-1, *ctx.shard_range), None


def _apply_locally(
    logits: VocabParallelLogits, name: str, function: Any, rest: Sequence[Any], kwargs: Any
) -> Tensor | None:
    """Applies a call to this rank's shard if it leaves the last dimension as it is, and else returns None."""
    local, last = logits.local, logits.local.dim() - 1
    if name in ("view", "reshape") and rest and not kwargs:
        shape = rest[0] if isinstance(rest[0], Sequence) else rest
        return function(local, (*shape[:-1], local.shape[-1])) if shape[-1] == logits.vocabulary.size else None
    if name == "flatten":
        keeps = kwargs.get("end_dim", rest[1] if rest[1:] else -1) % local.dim() != last
    elif name == "__getitem__":
        index = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
        used = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else 1 for i in index)
        reaches_last = used > last or any(i is ... for i in index)
        keeps = not reaches_last or (isinstance(index[-1], slice) and index[-1] == slice(None))
    else:
        keeps = name in _ELEMENTWISE and next(tensors_among([*rest, *kwargs.values()]), None) is None
    return function(local, *rest, **kwargs) if keeps else None


def _is_plain_loss(logits: Tensor, target: Tensor, **options: Any) -> bool:
    extras = options["label_smoothing"] or any(options[key] is not None for key in ("weight", "size_average", "reduce"))
    return logits.dim() == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64 and not extras


def _cross_entropy(logits: VocabParallelLogits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    vocabulary, ignored = logits.vocabulary, target == ignore_index
    valid = ignored | ((target >= 0) & (target < vocabulary.size))
    assert_async(valid.all(), "a target of the cross-entropy is outside the vocabulary")
    losses = _CrossEntropy.apply(logits.local.float(), target, vocabulary)
    # `nll_loss` on one class applies the reduction, and leaves out the ignored positions.
    return functional.nll_loss(-losses, -ignored.long(), ignore_index=-1, reduction=reduction).to(logits.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Returns the losses as [positions, 1]. Forward and backward each allocate one buffer of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, vocabulary: VocabShard) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.cross_entropy = VocabParallelCrossEntropy(logits, labels, vocabulary)
        return ctx.cross_entropy.losses.clone()  # an output that `ctx` holds would be a reference cycle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.cross_entropy.gradient_(ctx.saved_tensors[0].softmax(1), grads[0]), None, None
