"""Keeps the loss's trace out of the blocks that have nothing to tell it.

A block is *quiet* if a traced call of it reduced nothing to a scalar and read no values. Later calls of it run
untraced, and their outputs get the flags that the trace found then. A block may stop being quiet, as when a script
turns on an auxiliary loss. The trace then meets a tensor that it did not see being made, and the micro-batch runs again
with every block traced. Where it cannot run again, only blocks without any of the user's code are skipped.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import starmap, zip_longest
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from phalanx.model.batch import tensors_of, versions_of
from phalanx.model.block_modes import BlockMode, BlockWrappers
from phalanx.model.library_blocks import LibraryBlock
from phalanx.model.losses.trace import WAITS, LossTrace, TensorInfo
from phalanx.model.tensor_calls import name_of, tensors_among
from phalanx.runtime.rng import keep_generators

Result = TypeVar("Result")
Scope = Callable[[], AbstractContextManager[Any]]
# The flags of the trace that a quiet block may raise.
_FLAGS = ("has_read_batch_size", "has_16_bit_results", "transforms_pooled", "may_use_statistic")


@dataclass(frozen=True, slots=True)
class _QuietCall:
    """What tracing a block's call came to."""

    dims: list[int]  # of the tensors that it returned
    origins: list[int | None]  # their flags, if the trace followed them
    flags: list[str]


class QuietBlocks:
    """What the traces of one model have learned about its blocks."""

    def __init__(self, wrappers: BlockWrappers, device: torch.device) -> None:
        self._wrappers, self._model, self._device = wrappers, wrappers.model, device
        self.calls: dict[Any, _QuietCall | None] = {}  # None for a call that must be traced
        self._library_blocks: dict[nn.Module, LibraryBlock] = {}
        self._usual_strangers: dict[Any, int] = {}  # of each kind of run that has been seen to be repeatable
        self._has_repeated = False

    def has_only_library_code(self, block: nn.Module) -> bool:
        if block not in self._library_blocks:
            self._library_blocks[block] = LibraryBlock(block)
        return self._library_blocks[block].is_untouched()

    def new_trace(self, samples: int, cross_entropy: Callable[..., Tensor] | None = None) -> "BlockTrace":
        self.serve(trace := BlockTrace(samples, cross_entropy))
        return trace

    def serve(self, trace: "BlockTrace") -> None:
        """Lets the trace skip this model's quiet blocks."""
        self._wrappers.attach()
        trace.blocks = self

    def run(
        self, work: Callable[["BlockTrace"], Result], new_trace: Callable[[], "BlockTrace"], around_repeat: Scope
    ) -> Result:
        """Runs a model and its loss, and once more if a skipped block turns out to have mattered.

        `around_repeat` undoes the side effects of the second run.
        """
        trace = new_trace()
        kind = self._model.training, torch.is_grad_enabled(), trace.samples
        if self._has_repeated:
            return work(trace)
        if kind not in self._usual_strangers:
            attributes, versions = _attributes_of(self._model), versions_of(list(self._model.buffers()))
            result = work(trace)
            is_stateless = all(starmap(is_, zip_longest(attributes, _attributes_of(self._model))))
            if is_stateless and versions == versions_of(list(self._model.buffers())) and not trace.communicates:
                self._usual_strangers[kind] = trace.strangers
            return result
        trace.may_repeat, rewind = True, keep_generators(self._device)
        result = work(trace)
        if not (trace.has_skipped and (trace.was_surprised or trace.strangers > self._usual_strangers[kind])):
            return result
        del result, trace  # and their activations
        self.calls, self._has_repeated = {}, True
        with around_repeat():
            rewind()
            return work(new_trace())


class BlockTrace(LossTrace, BlockMode):
    """It traces all blocks until a `QuietBlocks` serves it."""

    def __init__(self, samples: int, cross_entropy: Callable[..., Tensor] | None = None) -> None:
        super().__init__(samples, cross_entropy)
        self.samples = samples
        self.blocks: QuietBlocks | None = None
        self.may_repeat = self.has_skipped = False
        self.was_surprised = False  # by what a skipped block returned
        self.strangers = 0  # the calls on scalars and activations that it did not see being made
        self._is_quiet: bool | None = None  # so far, while it traces a block

    def call_block(self, block: nn.Module, arguments: Any, forward: Callable[[], Any]) -> Any:
        blocks = self.blocks
        if self.is_paused:
            return forward()
        if blocks is None or self._is_quiet is not None:
            with self:
                return forward()
        origin = self._origin(*arguments)[0] if self.follows_tensors else None
        key = block, block.training, torch.is_grad_enabled(), origin, self.follows_tensors and self.samples
        call = blocks.calls.get(key)
        if call is None or not (self.may_repeat or blocks.has_only_library_code(block)):
            output, found = self._learn(forward)
            blocks.calls[key] = blocks.calls.get(key, found) and found
            return output
        self.has_skipped, output = True, forward()
        tensors = [output] if isinstance(output, Tensor) else tensors_of(output)
        if [tensor.dim() for tensor in tensors] != call.dims:
            self.was_surprised, blocks.calls[key] = True, None
            return output
        for tensor, origin in zip(tensors, call.origins, strict=True):
            if origin is not None:
                self._infos[id(tensor)] = TensorInfo(weakref.ref(tensor), origin)
        for flag in call.flags:
            setattr(self, flag, True)
        return output

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.blocks is None or self.is_paused or torch.compiler.is_compiling():
            return super().__torch_function__(function, types, args, kwargs)
        self.strangers += any(map(self._is_stranger, tensors_among(args)))
        result = super().__torch_function__(function, types, args, kwargs)
        if self._is_quiet:
            is_scalar = isinstance(result, Tensor) and result.numel() == 1 and self._origin([result], {})[0]
            communicates = str(getattr(function, "__module__", "")).startswith("torch.distributed")
            self._is_quiet = not (is_scalar or communicates or name_of(function) in WAITS)
        return result

    def _is_stranger(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or self._find(tensor) is not None:
            return False
        return not tensor.dim() or (self.follows_tensors and tensor.grad_fn is not None)

    def _learn(self, forward: Callable[[], Any]) -> tuple[Any, _QuietCall | None]:
        """Traces a block. Returns its output, and what stands for the trace of later calls if the block is quiet."""
        strangers, self._is_quiet = self.strangers, True
        try:
            with self:
                output = forward()
        finally:
            is_quiet, self._is_quiet = self._is_quiet, None
        tensors = tensors_of(output)
        infos = [self._find(tensor) for tensor in tensors]
        has_counts = any(info and (info.stacked or info.divisor or info.denominator is not None) for info in infos)
        if not is_quiet or has_counts or not all(tensor.dim() for tensor in tensors):
            return output, None
        self.strangers = strangers
        origins = [info.origin if info else None for info in infos]
        return output, _QuietCall([each.dim() for each in tensors], origins, [f for f in _FLAGS if getattr(self, f)])


def _attributes_of(model: nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in (*vars(module).values(), *module._buffers.values())]
