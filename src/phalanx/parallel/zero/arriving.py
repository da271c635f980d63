"""Stages 1 and 2: all-gathers the updated weights, and with `zero.overlap_param_gather` lets that outlast the step.

Until its bucket has arrived, a parameter has a class that waits for it in any torch call. A module also waits for its
parameters when it is called, since its forward may hand them to native code, which no class can intercept.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import jit, nn

from phalanx.distributed import Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.distributed.transports.torch_backends import is_staged
from phalanx.model.blocks import find_blocks
from phalanx.model.patching import Order, untraced, wrap_method
from phalanx.model.tensor_calls import METADATA, name_of
from phalanx.parallel.zero.bucket import Bucket
from phalanx.runtime.buffers import count_views
from phalanx.runtime.device import call_on, current_stream
from phalanx.runtime.storage import FlatBuffer
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass


class _Arriving:
    """Is mixed into the class of the parameters of one bucket."""

    wait: ClassVar[Callable[[], None]]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if name_of(function) in METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        for kind in types:
            if issubclass(kind, _Arriving):
                kind.wait()
        return function(*args, **(kwargs or {}))


class _Gather(NamedTuple):
    bucket: Bucket
    work: Work
    stream: torch.cuda.Stream | None
    usual: type | None  # the class that its parameters get back; None if it must end within the update


class ArrivingWeights:
    def __init__(self) -> None:
        self._overlaps = False
        self._gathers: deque[_Gather] = deque()
        self._views: dict[Bucket, int] = {}  # how many of its memory the engine has
        self._classes: dict[Bucket, Any] = {}

    def overlap(self, model: nn.Module, undo: ExitStack) -> None:
        """Lets all-gathers outlast the update from now on."""
        if any(isinstance(module, jit.ScriptModule) for module in model.modules()):  # it reads weights unseen
            return
        self._overlaps, blocks = True, set(find_blocks(model))
        inside = {module for block in blocks for module in block.modules()} - blocks
        for module in (module for module in model.modules() if module not in inside):
            if parameters := list(module.parameters(recurse=module in blocks)):
                wrapper = partial(self._wait_first, parameters)
                wrap_method(module, "forward", wrapper, undo, Order.ENTRY, role="optional", in_graph=untraced)

    def follow(self, buckets: Sequence[Bucket]) -> None:
        """Takes new buckets, once the parameters point at them."""
        self._views = {bucket: count_views(bucket.full) for bucket in buckets if bucket.stage in (1, 2)}
        self._classes = {}

    def start(self, bucket: Bucket, source: FlatBuffer, *, may_outlast: bool) -> None:
        """Starts to all-gather a bucket's new shards into the model."""
        self.end_write()  # one that stays within the update has had a bucket's update to travel in
        # Through a view that the script holds, such as a state dict, it would read the weights unseen.
        may_outlast = may_outlast and self._overlaps and count_views(bucket.full) <= self._views[bucket]
        work, usual = bucket.all_gather_updated(source), None
        if may_outlast and work is not DONE and not is_staged(bucket.layout.pieces, bucket.dtype.itemsize):
            usual = type(bucket.parameters[0])
            if bucket not in self._classes:
                self._classes[bucket] = type("Parameter", (_Arriving, usual), {})
            self._classes[bucket].wait = partial(self.wait, bucket)
            for parameter in bucket.parameters:
                parameter.__class__ = self._classes[bucket]
        self._gathers.append(_Gather(bucket, work, current_stream(bucket.full.device), usual))

    def end_write(self) -> None:
        if self._gathers and self._gathers[-1].usual is None:
            self._finish(self._gathers[-1])
            self._gathers.pop()

    def wait(self, last: Bucket | None = None) -> None:
        """Waits for the buckets in their order, up to `last`."""
        while self._gathers:
            self._finish(self._gathers[0])
            if self._gathers.popleft().bucket is last:
                return

    def abandon(self) -> bool:
        """Stops waiting, since the other ranks may be gone. Returns whether any weights had yet to arrive."""
        gathers, self._gathers = self._gathers, deque()
        for gather in gathers:
            self._restore(gather)
        return any(gather.usual for gather in gathers)

    def _finish(self, gather: _Gather) -> None:
        gather.work.wait()
        with torch.inference_mode(False), torch.no_grad():
            call_on(gather.stream, gather.bucket.layout.to_wholes, gather.bucket.full)
        self._restore(gather)

    def _restore(self, gather: _Gather) -> None:
        if gather.usual:
            self._classes[gather.bucket].wait = lambda: None  # a class is freed only by the collector
            for parameter in gather.bucket.parameters:
                parameter.__class__ = gather.usual

    def _wait_first(self, parameters: Sequence[nn.Parameter], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        for parameter in parameters if self._gathers else ():
            if isinstance(parameter, _Arriving):
                type(parameter).wait()
        return forward(*args, **kwargs)
