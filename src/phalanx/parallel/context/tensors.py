"""Hidden states and logits that have their whole shape, while each rank of a context group stores only its rows.

What `local_ops.py` knows stays on the ranks. Any other operation all-gathers the tensor, so code that we do not know
computes what it would in one process. A tensor and its views are all-gathered as one, so a write shows in all of them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from phalanx.distributed import Group
from phalanx.errors import UsageError
from phalanx.model.batch import leaves_of, map_leaves
from phalanx.model.losses import LossTrace
from phalanx.model.tensor_calls import METADATA, name_of
from phalanx.parallel.context.collectives import all_to_all
from phalanx.parallel.context.rows import OwnRows, RowMap, as_index, take
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    function_mode_stack,
    is_in_custom_function,
    make_wrapper_subclass,
    never_compiled,
    tree_leaves,
    tree_map_only,
)


@dataclass(frozen=True)
class CutOrigin:
    """Where a tensor came from. What is computed from it has the same."""

    group: Group
    label: str  # of its collectives
    stays_cut: bool = True  # False where a pipeline logs each call, which it can replay only with whole results


class CutTensor(Tensor):
    local: Tensor  # [..., width]: the rows that this rank stores
    rows: RowMap
    origin: CutOrigin
    is_transposed: bool = False  # whether the rows lie along dimension 1, where a cross-entropy has its classes
    _gathered: Tensor | None = None
    _gathered_version: int = 0
    _viewed: "CutTensor | None" = None  # the tensor whose memory this one would share
    _take_view: Callable[[Tensor], Tensor]  # makes this tensor from `_viewed`

    @staticmethod
    def of(local: Tensor, rows: RowMap, origin: CutOrigin, *, transposed: bool = False) -> "CutTensor":
        with DisableTorchFunction():
            tensor = _Wrap.apply(local, rows, origin, transposed)
        vars(tensor).update(local=local, rows=rows, origin=origin, is_transposed=transposed)
        _mark_as_samples(tensor)
        return tensor

    def as_view_of(self, viewed: "CutTensor", take_view: Callable[[Tensor], Tensor]) -> "CutTensor":
        self._viewed, self._take_view = viewed, take_view
        return self

    @property
    def is_current(self) -> bool:
        """False once the whole tensor has been written to, which `local` does not show."""
        base = self._base_tensor()
        whole = base._gathered
        return whole is None or not (whole.is_inference() or whole._version != base._gathered_version)

    def compact(self) -> "CutTensor":
        """Returns an equal tensor for which each rank stores just its rows, in their order."""
        _mark_as_samples(self.local)
        if self.rows.is_compact:
            return self
        group = self.origin.group
        local = take(self.local.flatten(0, -2), self.rows.stored_at(group.rank))
        rows = RowMap.of_owners(self.rows.owners, group.size)
        return CutTensor.of(local, rows, self.origin, transposed=self.is_transposed)

    def whole(self) -> Tensor:
        """All-gathers the tensor, once. Collective."""
        if self._gathered is None:
            with torch.enable_grad():  # later uses may need the gradient
                if self._viewed is None:
                    own = own_rows(self)
                    whole = own.gather(own.values).view(*self.rows.places.shape, self.local.shape[-1])
                    whole = whole.mT.contiguous() if self.is_transposed else whole
                else:
                    whole = self._take_view(self._viewed.whole())
            self._gathered, self._gathered_version = whole, 0 if whole.is_inference() else whole._version
        if is_in_custom_function() and not self.is_current and self.grad_fn:
            self.grad_fn.misses_a_write = True  # type: ignore[attr-defined]
        return self._gathered

    def rows_for_probe(self, samples: slice) -> Tensor:
        """Returns the values of some samples, and leaves this tensor as it is. Collective."""
        part = self[samples]
        own = own_rows(part)
        values = own.values.rows_for_probe(slice(None)) if hasattr(own.values, "rows_for_probe") else own.values
        return own.gather(values).view(part.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CutTensor(shape={tuple(self.shape)}, dtype={self.dtype}, on {self.origin.group.size} ranks)"

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        from phalanx.parallel.context.local_ops import apply_locally  # which makes tensors of this class

        name, kwargs = name_of(function), kwargs or {}
        if name in METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        # A custom autograd function would give its history to the result, and not to the result's rows.
        stays_cut = not is_in_custom_function() and all(each.origin.stays_cut and each.is_current for each in tensors)
        if stays_cut and (result := apply_locally(name, function, args, kwargs)) is not NotImplemented:
            return result
        whole_args, whole_kwargs = tree_map_only(cls, cls.whole, (tuple(args), kwargs))
        if name in ("register_hook", "retain_grad"):  # later uses must go through the whole, as after a write
            args[0]._base_tensor()._gathered_version = -1
        return function(*whole_args, **whole_kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # as autograd does to a tensor that it has saved
            alias = make_wrapper_subclass(cls, args[0].shape, dtype=args[0].dtype, device=args[0].device)
            vars(alias).update(vars(args[0]))
            return alias
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.whole().detach(), (tuple(args), kwargs or {}))
        return function(*args, **kwargs)

    def _base_tensor(self) -> "CutTensor":
        return self if self._viewed is None else self._viewed._base_tensor()


def own_rows(tensor: Tensor) -> OwnRows:
    """Returns this rank's rows of any tensor, which are all of them unless it is cut."""
    if not isinstance(tensor, CutTensor):
        return OwnRows(tensor.flatten(0, -2))
    if not tensor.is_current:
        return own_rows(tensor.whole())
    compact = tensor.compact()
    return OwnRows(compact.local.flatten(0, -2), tensor.origin.group, compact.rows, tensor.origin.label)


def make_whole(tree: Any, most_dims: float = math.inf) -> Any:
    """All-gathers the cut tensors in a model's output. Collective."""

    def is_wanted(leaf: Any) -> bool:
        return isinstance(leaf, CutTensor) and leaf.dim() <= most_dims

    if not any(map(is_wanted, leaves_of(tree))):
        return tree
    return map_leaves(lambda leaf: leaf.whole() if is_wanted(leaf) else leaf, tree)


def _mark_as_samples(tensor: Tensor) -> None:
    """Tells a loss's trace, which cannot follow a tensor into its rows or out of them."""
    for mode in function_mode_stack():
        if isinstance(mode, LossTrace) and mode.follows_tensors:
            with DisableTorchFunction():
                mode.mark_as_samples([tensor])


class _Wrap(Function):
    """Wraps a rank's rows. Its backward runs only if the tensor was passed directly to a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, rows: RowMap, origin: CutOrigin, transposed: bool) -> Tensor:
        ctx.layout, ctx.misses_a_write = (local.shape, rows, origin, transposed), False
        shape = [*rows.places.shape]
        shape.insert(1 if transposed else len(shape), local.shape[-1])
        return make_wrapper_subclass(CutTensor, shape, dtype=local.dtype, device=local.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.misses_a_write:
            raise UsageError(
                "context.size: a tensor of all tokens was changed in place and then given to a custom autograd "
                "function, whose gradient would miss the change; give it a clone"
            )
        shape, rows, origin, transposed = ctx.layout
        group, width = origin.group, shape[-1]
        grad = (grads[0].movedim(1, -1) if transposed else grads[0]).reshape(-1, width)
        stored = grad.new_zeros(sum(rows.counts), width).index_add_(0, as_index(rows.places.ravel(), grad.device), grad)
        received = all_to_all(stored, group, rows.counts, [rows.counts[group.rank]] * group.size, origin.label)
        return received.view(group.size, *shape).sum(0), None, None, None
