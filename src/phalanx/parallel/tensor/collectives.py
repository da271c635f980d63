"""Megatron's operators for tensor (tp) and sequence (sp) parallelism: collectives that autograd can differentiate.

Shards along a dimension may differ in length by one, so the operators that all-gather take the full `length`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function_unary

from phalanx.distributed import Group, Work
from phalanx.distributed.layout import even_run

Operation = Callable[..., Tensor]
Queue = list[Callable[[], object]]
_LABEL: ContextVar[str] = ContextVar("label", default="the loss")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Labels the collectives inside it and those of their backward, so that ranks in different layers are detected."""
    token = _LABEL.set(label)
    try:
        yield
    finally:
        _LABEL.reset(token)


class _Collective(torch.autograd.Function):
    """If it `overlaps`, the layers that read its result may queue their weights' gradients in `ctx.meanwhile`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation, overlaps: bool = False) -> Tensor:
        ctx.operation, ctx.label = backward, _LABEL.get()
        if overlaps:
            ctx.meanwhile = []
            ctx.operation = partial(backward, meanwhile=ctx.meanwhile)
        return forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with labelled(f"the gradient of {ctx.label}"):
            return ctx.operation(grads[0]), None, None, None


def _torch_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes it one call to `__torch_function__`, so a pipeline can replay it and ZeRO-3 all-gathers its argument."""

    @wraps(function)
    def call(x: Tensor, *rest: Any) -> Tensor:
        return handle_torch_function(call, (x,), x, *rest) if has_torch_function_unary(x) else function(x, *rest)

    return call


@_torch_function
def copy_to_tp(x: Tensor, group: Group, overlaps: bool = False) -> Tensor:
    """Identity in forward, all-reduce in backward. If it `overlaps`, that runs behind its readers' weight gradients."""
    return _Collective.apply(x, Tensor.detach, partial(_all_reduce, group), overlaps)


@_torch_function
def reduce_from_tp(x: Tensor, group: Group) -> Tensor:
    """All-reduce in forward, identity in backward. It may overwrite `x`."""
    return _Collective.apply(x, lambda x: _all_reduce_(group, x.detach().contiguous()), lambda grad: grad)


@_torch_function
def gather_from_tp(x: Tensor, group: Group, dim: int, length: int) -> Tensor:
    """All-gather in forward, this rank's shard in backward."""
    return _Collective.apply(x, partial(_all_gather, group, dim, length), partial(_own_shard, group, dim))


@_torch_function
def scatter_to_tp(x: Tensor, group: Group, dim: int) -> Tensor:
    """This rank's shard in forward, all-gather in backward."""
    return _Collective.apply(x, partial(_own_shard, group, dim), partial(_all_gather, group, dim, x.shape[dim]))


@_torch_function
def gather_from_sp(x: Tensor, group: Group, dim: int, length: int) -> Tensor:
    """All-gather in forward, reduce-scatter in backward, which runs behind its readers' weight gradients."""
    return _Collective.apply(x, partial(_all_gather, group, dim, length), partial(_reduce_scatter, group, dim), True)


@_torch_function
def reduce_scatter_to_sp(x: Tensor, group: Group, dim: int) -> Tensor:
    """Reduce-scatter in forward, all-gather in backward."""
    return _Collective.apply(x, partial(_reduce_scatter, group, dim), partial(_all_gather, group, dim, x.shape[dim]))


def _all_reduce(group: Group, x: Tensor, meanwhile: Queue | None = None) -> Tensor:
    return _all_reduce_(group, _contiguous_copy(x), meanwhile)


def _all_reduce_(group: Group, x: Tensor, meanwhile: Queue | None = None) -> Tensor:
    _wait(group.all_reduce(x, what=f"sum for {_LABEL.get()}"), meanwhile)
    return x


def _wait(work: Work, meanwhile: Queue | None) -> None:
    while meanwhile:
        meanwhile.pop(0)()
    work.wait()


def _own_shard(group: Group, dim: int, x: Tensor) -> Tensor:
    return _contiguous_copy(x.narrow(dim, *even_run(x.shape[dim], group.size, group.rank)))


def _all_gather(group: Group, dim: int, length: int, x: Tensor) -> Tensor:
    shard = _padded(x, dim, -(-length // group.size)).contiguous()
    shards = shard.new_empty(group.size, *shard.shape)
    group.all_gather(shards.view(-1), shard.view(-1), (shard.numel(),), what=f"gather for {_LABEL.get()}").wait()
    return torch.cat([s.narrow(dim, 0, even_run(length, group.size, rank)[1]) for rank, s in enumerate(shards)], dim)


def _reduce_scatter(group: Group, dim: int, x: Tensor, meanwhile: Queue | None = None) -> Tensor:
    shards = x.tensor_split(group.size, dim)
    stacked = torch.stack([_padded(shard, dim, shards[0].shape[dim]) for shard in shards]).contiguous()
    reduced = stacked.new_empty(shards[0].shape)
    what = f"sum for {_LABEL.get()}"
    work = group.reduce_scatter(reduced.view(-1), stacked.view(-1), (reduced.numel(),), accumulate=False, what=what)
    _wait(work, meanwhile)
    return reduced.narrow(dim, 0, shards[group.rank].shape[dim]).contiguous().detach()


def _contiguous_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [0, missing]) if missing else x
