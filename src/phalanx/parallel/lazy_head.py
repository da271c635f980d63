"""Gives a script's language model the chunked head: its logits are computed only if more than their loss is read."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.patching import Order, wrap_method
from phalanx.model.router_loss import is_counting
from phalanx.parallel.deferred_logits import DeferredLogits
from phalanx.parallel.head import ChunkLoss, HeadLoss, LogitTransform, head_inputs
from phalanx.runtime.torch_private import assert_async

LEAST_LOGITS = 2**22  # fewer are computed as they are
_Step = Callable[[Tensor], Tensor]


class LazyHead:
    """Inside `deferring()`, the model's head returns `LazyLogits`."""

    def __init__(self, model: nn.Module, undo: ExitStack, *, enabled: bool, split: Container[nn.Parameter]) -> None:
        """A head whose weight is among the `split` parameters is left to tensor parallelism."""
        self.living = WeakIdKeyDictionary()
        self.has_given_loss = False  # in this pass
        self.is_wasteful = False  # a pass has needed the logits after their loss, and so has computed them twice
        self._is_on = False
        head = _find_head(model) if enabled else None
        if head is not None and head.weight not in split:
            wrap_method(head, "forward", partial(self._forward, head), undo, Order.GRADIENT, role="shortcut")

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Surrounds the model and its loss. Logits that the script keeps get their values at the end."""
        was_on, self._is_on, self.has_given_loss = self._is_on, not self.is_wasteful, False
        try:
            yield
            for logits in list(self.living):
                logits.made_whole()
        finally:
            self._is_on, self.living = was_on, WeakIdKeyDictionary()

    def _forward(self, head: nn.Linear, forward: _Step, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if not self._is_on or type(hidden) is not Tensor or not _suits(head, hidden):
            return forward(*args, **kwargs)
        # Under ZeRO-3 a view of a parameter is its all-gathered values.
        weight, bias = (None if each is None else each.view_as(each) for each in (head.weight, head.bias))
        assert weight is not None
        return LazyLogits.of(hidden.contiguous(), _Recipe(self, weight, bias, hidden.dtype))


@dataclass(frozen=True)
class _Recipe:
    """How logits follow from hidden states."""

    head: LazyHead
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    steps: tuple[_Step, ...] = ()  # after the matmul
    transform: LogitTransform = LogitTransform()  # noqa: RUF009

    def compute(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = functional.linear(hidden, weight, bias)
        for step in self.steps:
            logits = step(logits)
        return logits


class LazyLogits(DeferredLogits):
    """Holds the head's input as `local`."""

    _recipe: _Recipe

    @classmethod
    def of(cls, hidden: Tensor, recipe: _Recipe) -> Self:
        backward = partial(_gradients, recipe.compute)
        logits = cls._wrap(len(recipe.weight), recipe.dtype, backward, hidden, recipe.weight, recipe.bias)
        logits._recipe, recipe.head.living[logits] = recipe, True
        return logits

    def rows_for_probe(self, rows: slice) -> Tensor:
        """Returns some of the values, and leaves these logits as they are."""
        if self._base_logits()._whole is not None:
            return self.made_whole()[rows]
        return self._recipe.compute(self.local[rows], self._recipe.weight, self._recipe.bias)

    def _holding(self, local: Tensor) -> Self:
        return self.of(local, self._recipe)

    def _is_view_of(self, other: Any) -> bool:
        return self._recipe is other._recipe and super()._is_view_of(other)

    def _elementwise(self, name: str, call: _Step, operands: Sequence[Any]) -> Self | None:
        recipe, name = self._recipe, name.strip("_")
        scale, cap = recipe.transform.scale, recipe.transform.cap
        if name == "contiguous":
            return self if self.local.is_contiguous() else self._holding(call(self.local))
        if name in ("float", "to"):
            like = self.local.new_empty(0, dtype=self.dtype)
            if (cast := call(like)) is like:
                return self
            recipe = replace(recipe, dtype=cast.dtype)
            if cast.dtype != torch.float32 or cast.device != like.device:
                return None
        elif name == "tanh" and cap is None:
            recipe = replace(recipe, transform=LogitTransform(scale, 1.0))
        elif name in ("mul", "rmul", "div", "truediv") and len(operands) == 1 and _is_positive(operands[0]):
            factor = operands[0] if name.endswith("mul") else 1 / operands[0]
            recipe = replace(recipe, transform=LogitTransform(scale * factor, cap and cap * factor))
        else:
            return None
        return self.of(self.local, replace(recipe, steps=(*recipe.steps, call)))

    def _compute_whole(self) -> Tensor:
        recipe = self._recipe
        recipe.head.is_wasteful |= recipe.head.has_given_loss
        return recipe.compute(self.local, recipe.weight, recipe.bias)

    def _cross_entropy(self, target: Tensor, ignore_index: int, reduction: str) -> Tensor | None:
        if reduction not in ("sum", "mean"):
            return None
        recipe, hidden, is_kept = self._recipe, self.local, target != ignore_index
        if hidden.is_cpu:
            hidden, labels = hidden[is_kept], target[is_kept]
        else:  # selecting would make the host wait, so ignored positions get no input and the label -1
            assert_async(((target >= 0) | ~is_kept).all(), "a target of the cross-entropy is negative")
            hidden, labels = torch.where(is_kept[:, None], hidden, 0), torch.where(is_kept, target, -1)
        on_gpu = not hidden.is_cpu
        head = recipe.weight, recipe.bias, recipe.transform
        *tensors, chunking = head_inputs(hidden, *head, fuses=True, on_gpu=on_gpu)
        if on_gpu:
            chunking = replace(chunking, chunk_loss=partial(_ignoring, chunking.chunk_loss, recipe.bias is not None))
        trains = torch.is_grad_enabled() and not is_counting.get()
        total = _RepeatableHeadLoss.apply(*tensors, chunking, labels, trains, recipe.compute)
        recipe.head.has_given_loss = True
        if reduction == "mean":  # of nothing it is NaN, with a gradient of zero
            count = is_kept.sum()
            total = total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0)
        return total.to(self.dtype)


class _RepeatableHeadLoss(HeadLoss):
    """A second backward pass, or one that builds a graph, goes through whole logits."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        hidden, weight, bias, _, labels, _, ctx.compute = args
        ctx.save_for_backward(hidden, weight, bias, labels)
        return HeadLoss.forward(ctx, *args[:-1])

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        if hasattr(ctx, "grads") and not torch.is_grad_enabled():
            return *HeadLoss.backward(ctx, loss_grad), None
        *sources, labels = ctx.saved_tensors

        def loss(*sources: Any) -> Tensor:
            return functional.cross_entropy(ctx.compute(*sources).float(), labels, ignore_index=-1, reduction="sum")

        return *_gradients(loss, loss_grad, sources), None, None, None, None


def _gradients(function: Callable[..., Tensor], grad: Tensor, sources: Sequence[Any]) -> list[Tensor | None]:
    """Runs `function` again inside a backward pass, and returns the gradients of its arguments."""
    builds_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        sources = [None if each is None else each.view_as(each) for each in sources]  # which have no hooks
        result = function(*sources)
    needs = [each is not None and each.requires_grad for each in sources]
    wanted = [each for each, is_needed in zip(sources, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=builds_graph))
    return [next(found) if is_needed else None for is_needed in needs]


def _ignoring(chunk_loss: ChunkLoss, has_bias: bool, logits: Tensor, labels: Tensor, trains: bool) -> Any:
    """Leaves out the positions with the label -1. Their input is zero, so only a bias would get their gradient."""
    losses, grad = chunk_loss(logits, labels.clamp(min=0), trains)
    if trains and has_bias:
        grad.masked_fill_(labels[:, None] < 0, 0)
    return losses.masked_fill(labels < 0, 0), grad


def _suits(head: nn.Linear, hidden: Tensor) -> bool:
    if torch.compiler.is_compiling() or hidden.is_meta or torch.is_autocast_enabled(hidden.device.type):
        return False
    # In fp16 the gradient would be rounded before the loss scale applies.
    is_exact = hidden.dtype == head.weight.dtype and hidden.dtype in (torch.float32, torch.bfloat16)
    return is_exact and hidden.numel() // head.in_features * head.out_features > LEAST_LOGITS


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _find_head(model: nn.Module) -> nn.Linear | None:
    """Returns a transformers model's head, or else the last linear layer with an output for each token."""
    if is_hugging_face(base := base_of(model), "PreTrainedModel"):
        layers = [base.get_output_embeddings()]
    else:
        sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
        inside = {module for block in find_blocks(model) for module in block.modules()}
        layers = [each for each in model.modules() if each not in inside and getattr(each, "out_features", 0) in sizes]
    return layers[-1] if layers and type(layers[-1]) is nn.Linear else None
