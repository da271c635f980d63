"""One stage's run of the model's own `forward` on one micro-batch.

The run starts at the top. Until the stage begins nothing is computed: each closed module, and each torch call
between them, returns what the stage that ran it wrote in its page. Python's own state is thereby the same as in one
process, branches on data included. The run is abandoned where the next stage begins.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from phalanx.errors import ElsewhereError
from phalanx.model.batch import map_leaves
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.parallel.pipeline.partition.partitioner import Partition
from phalanx.parallel.pipeline.partition.split_points import listening
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, dump, load
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, all_same
from phalanx.parallel.pipeline.replay.values import PlaceholderTensor, ReplayEntry, ReplayLog, StageMessage, StageValues
from phalanx.parallel.pipeline.replay.variables import Variables

Call = Callable[..., Any]


@dataclass(frozen=True)
class ReplayContext:
    """What all runs of one model have in common."""

    model: nn.Module
    split: Partition
    names: Mapping[nn.Module, str]
    variables: Variables
    opened: Collection[str]  # modules that later stages replay call by call: they hold a cut, or have side effects
    recomputers: Mapping[nn.Module, Call]
    device: torch.device
    suspects: set[str] = field(default_factory=set)  # closed modules that this rank has seen a side effect of


class _End(BaseException):
    """The stage is over. No `except Exception` in the model may catch it."""


class StageForward(TorchFunctionMode):
    def __init__(self, setting: ReplayContext, stage: int, payloads: Mapping[int, StageMessage]) -> None:
        super().__init__()
        self.setting, self.stage, self._last = setting, stage, stage + 1 == len(setting.split.stages)
        self._earlier = payloads[stage - 1].pages if stage else ()
        self.values = StageValues(stage, self._earlier, payloads, setting.device)
        self.page = ReplayLog()
        self.products: dict[str, Tensor] = {}  # what later stages may ask for
        self.reached, self.stack = 0, [setting.model]  # the stage and the modules that the model's code is in
        self.in_model = False
        self._entries = [entry for page in self._earlier for entry in page.entries][::-1]
        self._replaying, self._hidden = True, 0  # calls inside a closed module are hidden from the page

    @property
    def pages(self) -> list[ReplayLog]:
        return [*self._earlier, self.page]

    def run(self, work: Callable[[Call], Any]) -> Any:
        """`work` is given what stands for the model. Only the last stage returns its result."""
        try:
            result = work(self._call_model)
            self._finish()
        except _End:
            return None
        return result

    def reach(self, stage: int) -> None:
        if stage <= self.reached:
            return
        if self._hidden:
            self.cut_inside_closed()
        self.reached = stage
        if self._replaying and stage >= self.stage:
            self._begin()
        if stage > self.stage:
            self._finish()
            raise _End

    def call_module(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = self.setting.names[module]
        closed = not self._hidden and name not in self.setting.opened
        if closed and self._replaying:
            return self._replay(name, "")
        self.stack.append(module)
        try:
            if self._replaying:
                return forward(*args, **kwargs)
            if not closed:
                return self.compute(module, forward, args, kwargs)
            on_top = _get_current_function_mode() is self  # a mode slows every call down
            with self._hiding(), _pop_mode_temporarily() if on_top else nullcontext():
                result = self.compute(module, forward, args, kwargs)
        finally:
            self.stack.pop()
        self._record(name, "", result)
        return result

    def compute(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._last or self.setting.names[module] in self.setting.opened:
            return self._recomputing(module, forward, args, kwargs)
        variables = self.setting.variables  # a side route that only some data takes escapes a survey
        before = Snapshot([*variables.near(module), *args, *kwargs.values()], variables.is_record, only_watching=True)
        result = self._recomputing(module, forward, args, kwargs)
        if not (all_same(before.values, [*variables.near(module), *args, *kwargs.values()]) and before.intact()):
            self.setting.suspects.update(self.setting.names[each] for each in self.stack)
            raise ElsewhereError(f"{self.setting.names[module]} has a side effect that later stages would miss")
        return result

    def _recomputing(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recompute = self.setting.recomputers.get(module)
        if recompute is None:
            return forward(*args, **kwargs)
        with self._hiding():  # a replay runs the bare module, so the page must not show the checkpoint's own calls
            return recompute(partial(_shown, weakref.ref(self), forward), *args, **kwargs)

    def cut_inside_closed(self) -> None:
        raise ElsewhereError(f"a stage begins inside {self.setting.names[self.stack[-1]]}")

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._hidden or (self._last and not self._replaying):
            return function(*args, **kwargs)
        if (name := name_of(function)) in METADATA and function.__name__ != "__set__":
            return function(*args, **kwargs)
        arguments, label = (*args, *kwargs.values()), f"{self.setting.names[self.stack[-1]]}:{name}".lstrip(":")
        numbers = repr([value for value in arguments if isinstance(value, int | float)])
        on_tensors = next(tensors_among(arguments), None) is not None
        if self._replaying and (on_tensors or (self._entries and self._entries[-1].label == label)):
            return self._replay(label, numbers)
        result = function(*args, **kwargs)
        if on_tensors or next(tensors_among([result]), None) is not None:
            if self._replaying:
                self._refuse_other_path(label)
            self._record(label, numbers, None if name == "register_hook" else result)
        return result

    def _call_model(self, *args: Any, **kwargs: Any) -> Any:
        model, split = self.setting.model, self.setting.split
        args, kwargs = map_leaves(self.values.take_input, (args, kwargs))
        buffers = [(m._buffers, dict(m._buffers)) for m in self.setting.names if m._buffers and self.stage]
        if not self.stage:
            self._begin()

        def on_mark() -> None:
            self.reach(0 if split.starts else min(self.reached + 1, len(split.stages) - 1))

        self.in_model = True
        try:
            with listening(on_mark), _saving_unseen(), self:
                output = model(*args, **kwargs)
        finally:
            self.in_model = False
            for table, before in buffers:  # a replayed `self.count += 1` assigns
                table.update(
                    {k: v for k, v in before.items() if table[k] is not v and self.values.is_foreign(table[k])}
                )
        if self._replaying:
            self._begin()
        if not self._last:
            self._finish()
            raise _End
        return output

    def _begin(self) -> None:
        if self._entries:
            self._refuse_other_path("the end")
        self._replaying = False
        with DisableTorchFunction():
            self.values.begin()

    def _finish(self) -> None:
        with DisableTorchFunction():
            self.products = self.values.finish(self.page)

    def _record(self, label: str, numbers: str, result: Any) -> None:
        if self._last:
            return
        try:
            with DisableTorchFunction():
                self.page.entries.append(
                    ReplayEntry(label, numbers, dump(result, partial(self.values.describe, label)))
                )
        except UnsendableError as error:
            raise ElsewhereError(f"the model cannot be cut after {label}: {error}") from None

    def _replay(self, label: str, numbers: str) -> Any:
        if not self._entries or self._entries[-1][:2] != (label, numbers):
            self._refuse_other_path(label, numbers)
        with DisableTorchFunction():
            return load(self._entries.pop().result, self.values.build)

    def _refuse_other_path(self, label: str, numbers: str = "") -> NoReturn:
        theirs = " ".join(self._entries[-1][:2]) if self._entries else "the end"
        raise ElsewhereError(
            f"{self.setting.names[self.stack[-1]] or 'the model'} cannot be cut, since its forward differs between "
            f"ranks: stage {self.stage} came to {label} {numbers} where an earlier stage came to {theirs}. It may "
            "not depend on the rank, on an unseeded generator, or on what a later stage set in an earlier pass"
        )

    @contextmanager
    def _hiding(self, by: int = 1) -> Iterator[None]:
        self._hidden += by
        try:
            yield
        finally:
            self._hidden -= by


def _shown(stage_forward: "weakref.ref[StageForward]", forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint keeps this until backward, when the passage is long over."""
    with running._hiding(-1) if (running := stage_forward()) else nullcontext():
        return forward(*args, **kwargs)


def _saving_unseen() -> AbstractContextManager[Any]:
    """A custom autograd function calls the engine's saved-tensor hooks in plain view, and in a replay with ghosts."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return nullcontext()

    def pack(tensor: Tensor) -> Any:
        with DisableTorchFunction(), suppress(ElsewhereError):  # a replay may also save another stage's parameter
            return None if isinstance(tensor, PlaceholderTensor) else hooks[0](tensor)
        return None

    return saved_tensors_hooks(pack, hooks[1])
