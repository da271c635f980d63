"""The collectives between a tensor group's layers, each with its gradient.

A tensor is *whole* (equal on all ranks), *partial* (its value is the sum over the ranks), or a *part* along one
dimension. Parts may differ in length by one.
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

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run

Operation = Callable[[Tensor], Tensor]
_PLACE: ContextVar[str] = ContextVar("place", default="the loss")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Names the exchanges in a block, and later their gradients', so that ranks in different layers are found out."""
    token = _PLACE.set(place)
    try:
        yield
    finally:
        _PLACE.reset(token)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation, ctx.place = backward, _PLACE.get()
        return forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with at(f"the gradient of {ctx.place}"):
            return ctx.operation(grads[0]), None, None


def _one_call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """To a mode or a subclass it is one torch call, so a pipeline can replay it and ZeRO-3 gathers its argument."""

    @wraps(function)
    def call(x: Tensor, *rest: Any) -> Tensor:
        return handle_torch_function(call, (x,), x, *rest) if has_torch_function_unary(x) else function(x, *rest)

    return call


@_one_call
def fan_out(x: Tensor, group: Group) -> Tensor:
    """Of a whole tensor that each rank uses for its own part of the work."""
    return _Exchange.apply(x, Tensor.detach, lambda g: _sum(group, g.clone(memory_format=torch.contiguous_format)))


@_one_call
def sum_up(x: Tensor, group: Group) -> Tensor:
    """From partial to whole, in the memory of `x`."""
    return _Exchange.apply(x, lambda x: _sum(group, x.detach().contiguous()), lambda grad: grad)


@_one_call
def join(x: Tensor, group: Group, dim: int, length: int) -> Tensor:
    """From parts to whole."""
    return _Exchange.apply(x, partial(_join, group, dim, length), partial(_take, group, dim))


@_one_call
def take(x: Tensor, group: Group, dim: int) -> Tensor:
    """From whole to parts."""
    return _Exchange.apply(x, partial(_take, group, dim), partial(_join, group, dim, x.shape[dim]))


@_one_call
def join_and_fan_out(x: Tensor, group: Group, dim: int, length: int) -> Tensor:
    return _Exchange.apply(x, partial(_join, group, dim, length), partial(_sum_and_take, group, dim))


@_one_call
def sum_and_take(x: Tensor, group: Group, dim: int) -> Tensor:
    return _Exchange.apply(x, partial(_sum_and_take, group, dim), partial(_join, group, dim, x.shape[dim]))


def _sum(group: Group, x: Tensor) -> Tensor:
    group.all_reduce(x, what=f"sum for {_PLACE.get()}").wait()
    return x


def _take(group: Group, dim: int, x: Tensor) -> Tensor:
    return x.narrow(dim, *even_run(x.shape[dim], group.size, group.rank)).clone(memory_format=torch.contiguous_format)


def _join(group: Group, dim: int, length: int, x: Tensor) -> Tensor:
    ours = _padded(x, dim, -(-length // group.size)).contiguous()
    everyone = ours.new_empty(group.size, *ours.shape)
    group.all_gather(everyone.view(-1), ours.view(-1), (ours.numel(),), what=f"gather for {_PLACE.get()}").wait()
    return torch.cat([p.narrow(dim, 0, even_run(length, group.size, rank)[1]) for rank, p in enumerate(everyone)], dim)


def _sum_and_take(group: Group, dim: int, x: Tensor) -> Tensor:
    parts = x.tensor_split(group.size, dim)
    everyone = torch.stack([_padded(part, dim, parts[0].shape[dim]) for part in parts]).contiguous()
    ours = everyone.new_empty(parts[0].shape)
    what = f"sum for {_PLACE.get()}"
    group.reduce_scatter(ours.view(-1), everyone.view(-1), (ours.numel(),), accumulate=False, what=what).wait()
    return ours.narrow(dim, 0, parts[group.rank].shape[dim]).contiguous().detach()


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [0, missing]) if missing else x
