"""Synchronized BatchNorm across the data-parallel ranks.

The all-reduces of each layer's sums, and of their gradients, are ops of ZeRO's collective schedule. A rank that has no
samples therefore still takes part, with zeros, and its running statistics are still updated.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.distributed.mesh import Mesh
from phalanx.errors import ConfigError, UsageError
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.zero import NORM, NORM_GRAD, CollectiveScheduler
from phalanx.runtime.torch_private import BatchNormBase, is_in_backward


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, join: Callable[[str, Tensor], Tensor]) -> Tensor:
        ctx.join = join
        return join(NORM, sums)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.join(NORM_GRAD, grads[0]), None


class _RedirectBatchNorm(TorchFunctionMode):
    """Sends the call of `batch_norm` in a subclass's own forward to another function."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement, self.was_called = replacement, False

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is functional.batch_norm:
            self.was_called = True
            if kwargs["training"]:
                return self._replacement(args[0], kwargs["weight"], kwargs["bias"])
        return function(*args, **(kwargs or {}))


class BatchNorms:
    def __init__(self, model: nn.Module, mesh: Mesh, collectives: CollectiveScheduler, *, synchronize: bool) -> None:
        named = {name: module for name, module in model.named_modules() if isinstance(module, BatchNormBase)}
        self._names, self._layers, self._mesh, self._collectives = list(named), list(named.values()), mesh, collectives
        self._synchronize = synchronize
        self._joining = synchronize and mesh.data_size > 1 and mesh.pipeline_size == 1
        self._warned = False
        self._sums: dict[tuple[str, int], Tensor] = {}  # this rank's, for the op that it is about to reach
        self.check_pipeline(splits_unasked=False)
        for name, layer in named.items():
            if isinstance(layer, nn.SyncBatchNorm) and mesh.data_size > 1 and not synchronize:
                raise UsageError(f"{name} is a SyncBatchNorm, but sync_batch_norm is false; remove that setting")

    def check_pipeline(self, *, splits_unasked: bool) -> None:
        """Refuses BatchNorm where a pipeline hides a part of the batch. `splits_unasked`: implicit micro-batches."""
        if not self._synchronize or self._mesh.pipeline_size == 1:
            return
        for name in (name for name, layer in zip(self._names, self._layers, strict=True) if _uses_batch(layer)):
            if self._mesh.data_size > 1 or splits_unasked:
                raise ConfigError(
                    f"sync_batch_norm: the micro-batches and data ranks of a pipeline do not run in step, so {name} "
                    "cannot see the whole batch; set it to false for statistics of each micro-batch, put the layer in "
                    "eval mode, or use a norm that needs no batch, such as GroupNorm"
                )

    @property
    def joined(self) -> dict[nn.Module, int]:
        return {layer: index for index, layer in enumerate(self._layers) if self._joining}

    def attach(self, undo: ExitStack) -> None:
        for kind in (NORM, NORM_GRAD):
            self._collectives.issuers[kind] = partial(self._issue, kind)
        for layer, index in self.joined.items() if not self._mesh.idle else ():
            wrap_method(layer, "forward", partial(self._forward, index), undo, Order.BATCH_NORM)

    def warn_if_split(self, micro_batches: int) -> None:
        split_by_rank = self._mesh.data_size > 1 and not self._joining
        if not self._warned and (split_by_rank or micro_batches > 1) and any(map(_uses_batch, self._layers)):
            self._warned = True
            advice = "sync_batch_norm is false" if split_by_rank else "use a single micro-batch"
            self._mesh.warn(f"BatchNorm sees a part of the batch, so results differ from one process; {advice}")

    def share_statistics(self, call: str) -> None:
        """Broadcasts rank 0's statistics, so that evaluation does not depend on which rank holds a sample.

        Collective.
        """
        if not self._layers or self._joining:
            return
        self._mesh.sync.synchronize(call)
        for layer in self._layers:
            for buffer in layer.buffers(recurse=False):
                self._mesh.data.broadcast(buffer.data, 0, what="broadcast of BatchNorm statistics").wait()

    def _forward(self, index: int, plain_forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self._layers[index]
        if not _uses_batch(layer):
            return plain_forward(x, *args, **kwargs)
        if type(layer).forward in (BatchNormBase.forward, nn.SyncBatchNorm.forward):
            return self._normalize(index, x, layer.weight, layer.bias)
        counter = layer.num_batches_tracked
        batches = None if counter is None else counter.clone()

        def normalize(*arguments: Any) -> Tensor:
            if counter is not None and batches is not None:  # `_issue` counts, on all ranks
                counter.data.copy_(batches)
            return self._normalize(index, *arguments)

        with _RedirectBatchNorm(normalize) as redirect:
            output = plain_forward(x, *args, **kwargs)
        if not redirect.was_called:
            raise UsageError(
                f"sync_batch_norm cannot join {self._names[index]}, since {type(layer).__name__}.forward does not call "
                "torch.nn.functional.batch_norm; set sync_batch_norm to false for statistics of each rank's samples"
            )
        return output

    def _normalize(self, index: int, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        layer = self._layers[index]
        wide, shape = x.float(), (-1, *[1] * (x.dim() - 2))
        variance, mean = (part.double() for part in torch.var_mean(wide, [0, *range(2, x.dim())], correction=0))
        count = x.numel() // layer.num_features
        recomputing = is_in_backward()
        header = torch.stack([mean.new_full((), count), mean.new_full((), layer.training and not recomputing)])
        sums = torch.cat([header, count * mean, count * (variance + mean * mean)])
        _, mean, variance = _moments(_AllReduce.apply(sums, partial(self._join, index)))
        y = (wide - mean.float().view(shape)) * torch.rsqrt(variance + layer.eps).float().view(shape)
        if weight is not None:
            y = y * weight.view(shape)
        return (y if bias is None else y + bias.view(shape)).to(x.dtype)

    def _join(self, index: int, kind: str, sums: Tensor) -> Tensor:
        self._sums[kind, index] = total = sums.clone()
        self._collectives.note((kind, index))
        self._collectives.reach((kind, index))
        return total

    @torch.no_grad()
    def _issue(self, kind: str, index: int) -> None:
        layer = self._layers[index]
        sums = self._sums.pop((kind, index), None)
        if sums is None:
            sums = torch.zeros(2 + 2 * layer.num_features, dtype=torch.float64, device=self._mesh.device)
        self._mesh.data.all_reduce(sums, what=f"sum of BatchNorm {index}'s statistics").wait()
        if kind == NORM and layer.running_mean is not None:
            assert layer.running_var is not None and layer.num_batches_tracked is not None
            count, mean, variance = _moments(sums)
            moves = sums[1] > 0
            layer.num_batches_tracked += moves
            rate = 1 / layer.num_batches_tracked.clamp(min=1) if layer.momentum is None else layer.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            for running, value in ((layer.running_mean, mean), (layer.running_var, unbiased)):
                running.data.lerp_(value.to(running.dtype), (moves * rate).to(running.dtype))


def _uses_batch(layer: BatchNormBase) -> bool:
    return layer.training or layer.running_mean is None


def _moments(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the count, mean and variance from [count, ranks that update the statistics, sums, sums of squares]."""
    count = sums[0].clamp(min=1)
    mean, mean_square = (sums[2:] / count).chunk(2)
    return count, mean, (mean_square - mean * mean).clamp(min=0)
