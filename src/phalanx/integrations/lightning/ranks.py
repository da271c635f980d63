"""The collectives that Lightning and a script ask of a strategy. They span the data-parallel ranks.

Inside a step, a rank without samples joins each collective and contributes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phalanx.config import Config
from phalanx.distributed import World
from phalanx.errors import UsageError
from phalanx.integrations.ranks import DataLayout, loop_ranks
from phalanx.runtime.torch_private import DisableTorchFunction

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda stack: stack.sum(0, dtype=stack.dtype if stack.dtype != torch.bool else None),
    "mean": lambda stack: stack.sum(0) / len(stack),
    "avg": lambda stack: stack.sum(0) / len(stack),
    "max": lambda stack: stack.amax(0),
    "min": lambda stack: stack.amin(0),
    "product": lambda stack: stack.prod(0),
}


class Ranks:
    def __init__(self, world: World, config: Config) -> None:
        self.world, self.loop = world, loop_ranks(config.timeout)
        if self.loop.size != world.size:
            raise UsageError(
                f"an earlier Trainer of this script ran on {self.loop.size} ranks; give all the same devices"
            )
        self._layout = DataLayout.of(config, self.loop)
        self.data_rank, self.data_size = self._layout.rank, self._layout.size
        self.gathers = 0  # counts them, so that a step can tell whether its loss has used other ranks' values

    def exchange(self, call: str, value: Any = None) -> list[Any]:
        """Returns every rank's JSON value."""
        with DisableTorchFunction():
            return self.loop.sync.synchronize(call, value)

    def gather(self, call: str, value: Any) -> list[Any]:
        """Returns each data rank's object, with its tensors on the CPU. None is left out."""
        self.gathers += 1
        return self._layout.of_shares(self.loop.all_gather(value, call))

    def of_data_ranks(self, by_rank: list[Any]) -> list[Any]:
        return [by_rank[leader] for leader in self._layout.leaders]

    def broadcast(self, call: str, value: Any, source: int) -> Any:
        is_source = self.world.rank == source
        sent = self.loop.all_gather([value] if is_source else None, call)[source]
        if sent is None:
            raise UsageError(f"{call}: rank {source} has no samples in this step; broadcast from rank 0")
        return value if is_source else sent[0]

    def reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        name = str(getattr(operation, "name", operation) or "sum").lower()
        if name not in _REDUCTIONS:
            raise UsageError(f"strategy.reduce() knows {', '.join(_REDUCTIONS)}, and not {operation!r}")
        if self.data_size == 1:
            return tensor
        with DisableTorchFunction():
            return _REDUCTIONS[name](torch.stack(self.gather("strategy.reduce()", tensor))).to(tensor.device)

    def all_gather(self, tensor: Tensor, *, sync_grads: bool) -> Tensor:
        """Stacks the data ranks' tensors. If their lengths differ, it joins them as the one row of the result."""
        if self.data_size == 1:
            return tensor
        if sync_grads and tensor.requires_grad:
            return _AllGather.apply(tensor, self)
        with DisableTorchFunction():
            parts = self.gather("self.all_gather()", tensor)
            is_even = len({part.shape for part in parts}) == 1
            return (torch.stack(parts) if is_even else torch.cat(parts)[None]).to(tensor.device)

    def sum_in_backward(self, tensor: Tensor) -> Tensor:
        """All-reduces over the data ranks, without the engine's barrier, which would end the backward's round."""
        total = tensor.to("cpu", torch.float32).contiguous() / (self.world.size // self.data_size)
        self.loop.group.all_reduce(total, what="the backward pass of self.all_gather()").wait()
        return total.to(tensor.device, tensor.dtype)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks, parts = ranks, ranks.gather("self.all_gather()", tensor)
        if len(parts) < ranks.data_size or len({part.shape for part in parts}) > 1:
            raise UsageError(
                "self.all_gather(sync_grads=True) needs as many samples on every rank, and this batch does not divide "
                "evenly; give the DataLoader drop_last=True"
            )
        return torch.stack(parts).to(tensor.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum_in_backward(grads[0])[ctx.ranks.data_rank], None
