"""Wraps a model so that its backward ends with the workers' average gradient."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.autograd import Variable

from phalanx.errors import UsageError
from phalanx.ps.broadcasts import broadcast_parameters
from phalanx.ps.compression import Compression, Compressor
from phalanx.ps.gradients import GradientAverager
from phalanx.runtime.attributes import overriding
from phalanx.runtime.torch_private import tree_leaves


class DistributedDataParallel(nn.Module):
    """Starts from rank 0's weights. With `broadcast_buffers`, each forward first takes rank 0's buffers."""

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        broadcast_buffers: bool = True,
        compression: Compressor = Compression.none,
    ) -> None:
        super().__init__()
        if device_ids and len(device_ids) > 1:
            raise UsageError(f"device_ids should name one device, not {device_ids}; start one worker for each")
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self._is_syncing, self._is_queued, self._is_averaged = True, False, False
        this = weakref.proxy(self)  # without a cycle, a dropped wrapper stops at the same line on every worker
        self._averager = GradientAverager(compression, 1, lambda: this._on_gradient())
        self._averager.track(module.named_parameters())
        broadcast_parameters(chain(module.named_parameters(), module.named_buffers()), 0)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        self._is_queued = self._is_averaged = False
        self._averager.track(self.module.named_parameters())
        if self.broadcast_buffers:
            broadcast_parameters(self.module.named_buffers(), 0)
        output = self.module(*inputs, **options)
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn:  # reached before any backward that a checkpoint nests
                leaf.register_hook(lambda _: self._queue())
        return output

    def no_sync(self) -> AbstractContextManager[None]:
        """Accumulates gradients locally, without averaging them."""
        return overriding(self, "_is_syncing", False)

    def synchronize(self) -> None:
        """Averages the gradients, if the last backward has not: it was in `no_sync`, or reached no parameter."""
        if not self._is_averaged:
            self._averager.synchronize()
            self._is_averaged = True

    def _on_gradient(self) -> bool:
        self._is_averaged = False
        self._queue()
        return self._is_syncing

    def _queue(self) -> None:
        if self._is_syncing and not self._is_queued:
            self._is_queued = True
            Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self._is_queued = False
        if self._averager.has_local_gradients:
            self.synchronize()
