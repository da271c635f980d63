"""Logits that stay split by vocabulary, and their cross-entropy, which exchanges two numbers a position.

Invariant: logits and their views are gathered as one tensor, so a write into any of them shows in all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run
from phalanx.errors import UsageError
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.parallel.tensor.collectives import fan_out, join, sum_up

_BY_ELEMENT = frozenset("float to contiguous clone detach tanh mul div __mul__ __rmul__ __truediv__".split())  # noqa: SIM905


@dataclass(frozen=True)
class VocabShard:
    """This rank's run of a head's outputs."""

    group: Group
    size: int  # of the whole

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's place in this rank's run, or 0; and whether it is there."""
        start, length = even_run(self.size, self.group.size, self.group.rank)
        ours = (tokens >= start) & (tokens < start + length)
        return (tokens - start) * ours, ours

    def fan_out(self, hidden: Tensor) -> Tensor:
        return fan_out(hidden, self.group)

    def sum_up(self, partial: Tensor) -> Tensor:
        return sum_up(partial, self.group)

    def side_by_side(self, values: Tensor) -> Tensor:
        """Every rank's, along a new first dimension."""
        return join(values[None], self.group, 0, self.group.size)


class VocabParallelLogits(Tensor):
    """Has the shape of the whole logits. What a loss usually does to them stays local; anything else gathers them."""

    local: Tensor
    vocabulary: VocabShard
    gathered: Tensor | None = None
    joined_by: object = None  # the history of `gathered` before any write
    viewed: "VocabParallelLogits | None" = None  # the logits whose memory these share
    take_view: Callable[[Tensor], Tensor]  # makes these from those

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
            if (local := _locally(logits, name, function, args[1:], kwargs)) is not None:
                result = cls.of(local, logits.vocabulary)
                if torch._C._is_alias_of(local, logits.local):  # type: ignore[attr-defined]
                    result.viewed, result.take_view = logits, lambda whole: function(whole, *args[1:], **kwargs)
                return result
        whole_args, whole_kwargs = tree_map_only(cls, cls._whole, (tuple(args), kwargs))
        return function(*whole_args, **whole_kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits._whole().detach(), (tuple(args), kwargs or {}))
        return function(*args, **kwargs)

    def _stays_split(self) -> bool:
        """Not inside a custom autograd function, which would give its history to the wrapper and not to the part."""
        return self._base_logits().gathered is None and (torch.is_grad_enabled() or not self.local.requires_grad)

    def _base_logits(self) -> "VocabParallelLogits":
        return self if self.viewed is None else self.viewed._base_logits()

    def _whole(self) -> Tensor:
        if self.gathered is None:
            with torch.enable_grad():  # it serves later uses too
                if self.viewed is None:
                    self.gathered = join(self.local, self.vocabulary.group, -1, self.vocabulary.size)
                    self.joined_by = self.gathered.grad_fn
                else:
                    self.gathered = self.take_view(self.viewed._whole())
        if not torch.is_grad_enabled() and self.grad_fn and self._base_logits()._was_written():
            self.grad_fn.misses_a_write = True  # type: ignore[attr-defined]
        return self.gathered

    def _was_written(self) -> bool:
        return self.gathered is not None and self.gathered.grad_fn is not self.joined_by


class _Wrap(torch.autograd.Function):
    """Its backward runs only if the logits were given straight to a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, vocabulary: VocabShard) -> Tensor:
        ctx.run = even_run(vocabulary.size, vocabulary.group.size, vocabulary.group.rank)
        ctx.misses_a_write = False
        shape = (*local.shape[:-1], vocabulary.size)
        return Tensor._make_wrapper_subclass(VocabParallelLogits, shape, dtype=local.dtype, device=local.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        if ctx.misses_a_write:
            raise UsageError(
                "split logits were changed in place and then given to a custom autograd function, whose gradient "
                "would miss the change; give it logits.clone()"
            )
        return grads[0].narrow(-1, *ctx.run), None


def _locally(logits: VocabParallelLogits, name: str, function: Any, rest: Sequence[Any], kwargs: Any) -> Tensor | None:
    """The local result of a call that leaves the last dimension as it is."""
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
        keeps = name in _BY_ELEMENT and next(tensors_among([*rest, *kwargs.values()]), None) is None
    return function(local, *rest, **kwargs) if keeps else None


def _is_plain_loss(logits: Tensor, target: Tensor, **options: Any) -> bool:
    extras = options["label_smoothing"] or any(options[key] is not None for key in ("weight", "size_average", "reduce"))
    return logits.dim() == 2 and target.shape == logits.shape[:1] and target.dtype == torch.int64 and not extras


def _cross_entropy(logits: VocabParallelLogits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    vocabulary, ignored = logits.vocabulary, target == ignore_index
    valid = ignored | ((target >= 0) & (target < vocabulary.size))
    torch._assert_async(valid.all(), "a target of the cross-entropy is outside the vocabulary")
    places, ours = vocabulary.locate(target)
    total, picked = _Reduced.apply(logits.local.float(), places[:, None])
    totals, picks = vocabulary.side_by_side(torch.stack([total, torch.where(ours[:, None], picked, 0)])).unbind(1)
    chances = picks.sum(0) - totals.logsumexp(0)
    return functional.nll_loss(chances, -ignored.long(), ignore_index=-1, reduction=reduction).to(logits.dtype)


class _Reduced(torch.autograd.Function):
    """Each row's log-sum-exp, and its logit at a place. Backward makes one buffer of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, places)
        return logits.logsumexp(1, keepdim=True), logits.gather(1, places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        logits, places = ctx.saved_tensors
        return logits.softmax(1).mul_(grads[0]).scatter_add_(1, places, grads[1]), None
