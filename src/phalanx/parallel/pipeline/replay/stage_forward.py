"""Runs one stage of the model's own `forward` on one micro-batch.

The run starts at the top. Until the stage begins nothing is computed: each call returns what an earlier stage recorded
in its replay log. Python's own state is thereby the same as in one process, branches on data included. The run is
abandoned where the next stage begins.

An opaque module is logged as one call. An inlined module, which holds a split point or has side effects, runs its
Python code on every later stage too, and the calls inside it are logged one by one.
"""

import sys
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from phalanx.errors import ElsewhereError
from phalanx.model.batch import map_leaves
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.parallel.pipeline.partition.partitioner import Partition
from phalanx.parallel.pipeline.partition.split_points import on_pipe_split
from phalanx.parallel.pipeline.replay.matching import CallId, CallIdentifier, PendingCalls, ReplayEntry, call_site
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, dump, load
from phalanx.parallel.pipeline.replay.rng import global_rng_digest
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, all_same
from phalanx.parallel.pipeline.replay.values import PlaceholderTensor, ReplayLog, StageMessage, StageValues
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    current_function_mode,
    pop_mode_temporarily,
    top_saved_tensors_hooks,
)

Call = Callable[..., Any]


@dataclass(frozen=True)
class ReplayContext:
    """Holds what all runs of one model have in common."""

    model: nn.Module
    partition: Partition
    names: Mapping[nn.Module, str]
    variables: Variables
    inlined: Collection[str]
    recomputers: Mapping[nn.Module, Call]  # for the modules under activation checkpointing
    device: torch.device
    to_inline: set[str] = field(default_factory=set)  # opaque modules that this rank has seen a side effect of


class _StageEnd(BaseException):
    """Unwinds `forward` at the end of a stage. No `except Exception` in the model may catch it."""


class StageForward(TorchFunctionMode):
    """Replays the earlier stages' calls, and then computes and logs those of its own stage."""

    def __init__(self, context: ReplayContext, stage: int, messages: Mapping[int, StageMessage]) -> None:
        """`messages` are by the stage that sent them."""
        super().__init__()
        self.context, self.stage = context, stage
        self._is_last = stage + 1 == len(context.partition.stages)
        self._earlier_logs = messages[stage - 1].logs if stage else ()
        self.values = StageValues(stage, self._earlier_logs, messages, context.device)
        self.log = ReplayLog()
        self.outputs: dict[str, Tensor] = {}  # what later stages may ask for
        self.reached = 0  # the stage that the model's code is in
        self.stack = [context.model]  # the modules that it is in
        self.in_model = False
        self._to_replay = PendingCalls(entry for log in self._earlier_logs for entry in log.entries)
        self._identifier = CallIdentifier(context.names, context.variables, self.values.name_of)
        self._site = 0  # of the call of the inlined module that is running, with its string arguments
        self._replaying = True
        self._opaque_depth = 0  # while it is above 0, calls are not logged

    @property
    def logs(self) -> list[ReplayLog]:
        return [*self._earlier_logs, self.log]

    @property
    def current_module(self) -> str:
        return self.context.names[self.stack[-1]]

    def run(self, work: Callable[[Call], Any]) -> Any:
        """Calls `work` with a function that stands for the model. Only the last stage returns its result."""
        try:
            result = work(self._call_model)
            self._finish()
        except _StageEnd:
            return None
        return result

    def reach(self, stage: int) -> None:
        """Handles the split point at which `stage` begins."""
        if stage <= self.reached:
            return
        if self._opaque_depth:
            self.on_split_inside_opaque()
        self.reached = stage
        if self._replaying and stage >= self.stage:
            self._begin()
        if stage > self.stage:
            self._finish()
            raise _StageEnd

    def call_module(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = self.context.names[module]
        is_logged = not self._opaque_depth and (self._replaying or not self._is_last)
        is_opaque = not self._opaque_depth and name not in self.context.inlined
        call = self._identify(name, args, kwargs) if is_logged and is_opaque else None
        if call and self._replaying:
            return self._replay(self._to_replay.take(call) or self._raise_divergence(call))
        outer_site = self._site
        if is_logged and not is_opaque:
            strings = sorted(value for value in (*args, *kwargs.values()) if type(value) is str)
            self._site = call_site(sys._getframe(1), _SITE_BOUNDARIES, outer_site ^ zlib.crc32(repr(strings).encode()))
        self.stack.append(module)
        try:
            if self._replaying:
                return forward(*args, **kwargs)
            if not is_opaque:
                return self.compute(module, forward, args, kwargs)
            on_top = current_function_mode() is self  # a mode slows every call down
            with self._opaque(), pop_mode_temporarily() if on_top else nullcontext():
                result = self.compute(module, forward, args, kwargs)
        finally:
            self.stack.pop()
            self._site = outer_site
        if call:
            self._record(call, result)
        return result

    def compute(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs a module, and raises at a side effect that only this data causes, which tracing therefore missed."""
        context = self.context
        if self._is_last or context.names[module] in context.inlined:
            return self._call_checkpointed(module, forward, args, kwargs)
        before = Snapshot(self._reachable(module, args, kwargs), context.variables.is_user_object, compare_only=True)
        result = self._call_checkpointed(module, forward, args, kwargs)
        if not (all_same(before.values, self._reachable(module, args, kwargs)) and before.unchanged()):
            context.to_inline.update(context.names[each] for each in self.stack)
            raise ElsewhereError(f"{context.names[module]} has a side effect that later stages would miss")
        return result

    def on_split_inside_opaque(self) -> None:
        raise ElsewhereError(f"a stage begins inside {self.current_module}")

    def rng_digest(self) -> int | None:
        """Returns a checksum of Python's and NumPy's global generators, if they are seeded for this model."""
        return global_rng_digest() if self.context.variables.uses_global_rng else None

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._opaque_depth or (self._is_last and not self._replaying):
            return function(*args, **kwargs)
        if (name := name_of(function)) in METADATA and function.__name__ != "__set__":
            return function(*args, **kwargs)
        label = f"{self.current_module}:{name}".lstrip(":")
        on_tensors = next(tensors_among((*args, *kwargs.values())), None) is not None
        call = self._identify(label, args, kwargs) if on_tensors or self._to_replay.has(label) else None
        if call and self._replaying:
            if entry := self._to_replay.take(call):
                return self._replay(entry)
            if on_tensors:
                self._raise_divergence(call)
        result = function(*args, **kwargs)
        if on_tensors or next(tensors_among([result]), None) is not None:
            call = call or self._identify(label, args, kwargs)
            if self._replaying:
                self._raise_divergence(call)
            self._record(call, None if name == "register_hook" else result)
        return result

    def _identify(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallId:
        site = call_site(sys._getframe(2), _SITE_BOUNDARIES, self._site)
        with DisableTorchFunction():
            return self._identifier.identify(label, args, kwargs, site)

    def _reachable(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [*self.context.variables.reachable_from(module), *args, *kwargs.values()]

    def _call_checkpointed(
        self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        recompute = self.context.recomputers.get(module)
        if recompute is None:
            return forward(*args, **kwargs)
        with self._opaque():  # a replay runs the bare module, so the log must not show the checkpoint's own calls
            return recompute(partial(_call_logged, weakref.ref(self), forward), *args, **kwargs)

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        partition = self.context.partition
        self.values.number_inputs((args, kwargs))
        args, kwargs = map_leaves(self.values.take_input, (args, kwargs))
        buffers = [(m._buffers, dict(m._buffers)) for m in self.context.names if m._buffers and self.stage]
        if not self.stage:
            self._begin()

        def on_mark() -> None:
            if not partition.starts:  # split points that the config names overrule marks
                self.reach(min(self.reached + 1, len(partition.stages) - 1))

        self.in_model = True
        try:
            with on_pipe_split(on_mark), _unlogged_saved_tensor_hooks(), self:
                output = self.context.model(*args, **kwargs)
        finally:
            self.in_model = False
            for table, before in buffers:  # a replayed `self.count += 1` assigns another stage's value to a buffer
                for key, buffer in before.items():
                    if table[key] is not buffer and self.values.is_foreign(table[key]):
                        table[key] = buffer
        if self._replaying:
            self._begin()
        if not self._is_last:
            self._finish()
            raise _StageEnd
        return output

    def _begin(self) -> None:
        if self._to_replay.first():
            self._raise_divergence(None)
        self._check_rng()
        self._replaying = False
        with DisableTorchFunction():
            self.values.begin()

    def _check_rng(self) -> None:
        """Requires that the replay has drawn the same random numbers as the stage before."""
        expected = self._earlier_logs[-1].rng_digest if self.stage else None
        if expected is not None and self.rng_digest() not in (expected, None):
            raise ElsewhereError(
                f"stages {self.stage - 1} and {self.stage} drew different numbers from `random` or `numpy.random` in "
                "forward; if another thread draws from them too, give it or the model a generator of its own"
            )

    def _finish(self) -> None:
        self.log.rng_digest = self.rng_digest()
        with DisableTorchFunction():
            self.outputs = self.values.finish(self.log)

    def _record(self, call: CallId, result: Any) -> None:
        try:
            with DisableTorchFunction():
                pickled = dump(result, partial(self.values.describe, call.label))
        except UnsendableError as error:
            raise ElsewhereError(f"the model cannot be split after {call.label}: {error}") from None
        self.log.entries.append(ReplayEntry(call, pickled))

    def _replay(self, entry: ReplayEntry) -> Any:
        with DisableTorchFunction():
            return load(entry.result, self.values.build)

    def _raise_divergence(self, call: CallId | None) -> NoReturn:
        raise ElsewhereError(
            f"{self.current_module or 'the model'} cannot be split, since its forward differs between ranks: stage "
            f"{self.stage} came to {call or 'the end'} where an earlier stage came to "
            f"{self._to_replay.first() or 'the end'}. It may not depend on the rank, on an unseeded generator, on one "
            "that another thread draws from, or on what a later stage set in an earlier forward. If it iterates over "
            "a set, whose order differs between processes, sort the set or start all ranks with PYTHONHASHSEED=0"
        )

    @contextmanager
    def _opaque(self, by: int = 1) -> Iterator[None]:
        self._opaque_depth += by
        try:
            yield
        finally:
            self._opaque_depth -= by


_SITE_BOUNDARIES = (StageForward.call_module.__code__, StageForward._call_model.__code__)


def _call_logged(stage_forward: "weakref.ref[StageForward]", forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Logs the calls of a checkpointed module again. The reference is weak, since backward calls this much later."""
    running = stage_forward()
    with running._opaque(-1) if running else nullcontext():
        return forward(*args, **kwargs)


def _unlogged_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Keeps the engine's saved-tensor hooks out of the log, and from the placeholders that a custom function saves."""
    hooks = top_saved_tensors_hooks(False)
    if hooks is None:
        return nullcontext()

    def pack(tensor: Tensor) -> Any:
        with DisableTorchFunction(), suppress(ElsewhereError):  # a replay may also save another stage's parameter
            return None if isinstance(tensor, PlaceholderTensor) else hooks[0](tensor)
        return None

    return saved_tensors_hooks(pack, hooks[1])
