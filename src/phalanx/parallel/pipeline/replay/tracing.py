"""One stage's part of a tracing run, in which every live value reaches every later stage and all uses are observed.

It finds which values and parameters the stage reads, and which modules have side effects. Those are inlined, so that
later stages replay the effects. Ordinary runs then send only what was found, and a use of anything else raises.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from phalanx.errors import UsageError
from phalanx.model.tensor_calls import tensors_among
from phalanx.parallel.pipeline.replay.dataflow import StageTrace
from phalanx.parallel.pipeline.replay.op_observer import OpObserver
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, tensors_in
from phalanx.parallel.pipeline.replay.snapshot import Length, Snapshot, all_same, leaves, preserve_variables, same
from phalanx.parallel.pipeline.replay.stage_forward import Call, ReplayContext, StageForward
from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from phalanx.parallel.pipeline.replay.values import StageMessage
from phalanx.parallel.pipeline.replay.variables import ABSENT, package_of
from phalanx.runtime.torch_private import DisableTorchFunction
from phalanx.runtime.user_code import FRAMEWORKS

_LARGE_BYTES = 1 << 18
_Leaves = dict[str, Any]  # of a variable, by path
_State = dict[str, _Leaves]  # by variable


class TracingRun(StageForward):
    """Runs a stage's forward, and fills `trace` with what it observes."""

    def __init__(
        self, context: ReplayContext, stage: int, message: StageMessage | None, absent: Collection[Tensor]
    ) -> None:
        """`message` is from the previous stage. `absent` are the parameters that this rank lacks."""
        super().__init__(context, stage, {} if message is None else dict.fromkeys(range(stage), message))
        self.trace, self._absent = StageTrace(stage, inlined=sorted(context.to_inline)), absent
        self._after_replay: _State | None = None

    def run(self, work: Callable[[Call], Any]) -> Any:
        """Runs the stage, and leaves the model as it was."""
        model, trace = self.context.model, self.trace
        before, buffers = self._state(), dict(model.named_buffers())
        tensors = buffers | {
            name + path: leaf for name in before for path, leaf in before[name].items() if isinstance(leaf, Tensor)
        }
        saved, ids = TensorValues(buffers.values()), set(map(id, tensors.values()))

        def save_on_first_use(tensor: Tensor) -> None:
            if id(tensor) in ids:
                saved.keep(tensor)

        self._observer = OpObserver(
            dict(model.named_parameters()),
            self._absent,
            crosses=self._crosses,
            on_gradient=self._check_gradient,
            on_use=save_on_first_use,
        )
        try:
            # Autograd gets aliases, so that a tensor is alive only if the model's code can still reach it.
            with preserve_variables(self.context.variables), saved_tensors_hooks(Tensor.detach, lambda alias: alias):
                try:
                    with self._observer:
                        return super().run(work)
                finally:
                    written = saved.restore()
                    trace.written = [name for name, now in model.named_buffers() if buffers.get(name, now) is not now]
                    trace.written += [name for name, tensor in tensors.items() if id(tensor) in written]
                    self._record_changes(before, self._after_replay or before, self._state())
        finally:
            self._record_reads(tensors)
            del self._observer

    def message(self) -> StageMessage:
        """Returns every live value, for the next stage."""
        values = self.values.received | {name: t for name, t in self.outputs.items() if t.layout == torch.strided}
        copies = {name: value.detach().clone() for name, value in values.items()}  # the reader may be on this rank
        return StageMessage(copies, {name for name, value in values.items() if value.requires_grad}, self.logs)

    def compute(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs a module, and inlines it if it has a side effect."""
        if module in self.context.recomputers:
            forward = partial(_without_activations, forward)
        if self._is_last:  # no later stage has to replay it
            return forward(*args, **kwargs)
        created, rng_digest = self._observer.created, self.rng_digest()
        start = len(created)
        before = Snapshot(self._reachable(module, args, kwargs), _is_object, compare_only=True)
        result = forward(*args, **kwargs)
        unchanged = all_same(before.values, self._reachable(module, args, kwargs)) and before.unchanged()
        del before
        created[start:] = [reference for reference in created[start:] if reference() is not None]
        alive = [tensor for reference in created[start:] if (tensor := reference()) is not None]
        if not (unchanged and rng_digest == self.rng_digest() and _carries_all(result, alive)):
            self._inline(self.stack)
        elif module._forward_hooks or not FRAMEWORKS.issuperset(map(package_of, module._forward_pre_hooks.values())):
            self._inline(self.stack[:-1])  # hooks run around the module, and may keep what it takes or returns
        return result

    def on_split_inside_opaque(self) -> None:
        self._inline(self.stack)

    def _begin(self) -> None:
        super()._begin()
        self._after_replay = self._state() if self.stage else None

    def _check_rng(self) -> None:
        """Accepts any state, since the modules that draw are not all inlined yet."""

    def _inline(self, modules: Sequence[nn.Module]) -> None:
        self.trace.inlined = sorted({*self.trace.inlined, *(self.context.names[module] for module in modules)})

    def _state(self) -> _State:
        variables = self.context.variables
        return {name: dict(leaves(value, variables.is_whole)) for name, value in variables.named_values()}

    def _record_reads(self, state_tensors: Mapping[str, Tensor]) -> None:
        trace, read, parameters = self.trace, self._observer.read, self.context.model.named_parameters()
        trace.began = self.reached >= self.stage
        trace.writes_inputs = any("@-1" in name for name in self.log.written)
        trace.transmitted = [name for name, p in parameters if id(p) in read and p in self._absent]
        trace.read = [name for name, tensor in state_tensors.items() if id(tensor) in read]
        trace.values = [self.values.route(name, t) for name, t in self.values.received.items() if id(t) in read]

    def _record_changes(self, before: _State, after_replay: _State, after: _State) -> None:
        trace, variables = self.trace, self.context.variables
        changed, inherited = _changes(before, after), _changes(before, after_replay)
        trace.undone = sorted(inherited - changed)
        trace.stateful = sorted({name.rpartition(".")[0] for name in changed | inherited} & variables.attributes.keys())
        if not self.stage:
            return
        for name in sorted(changed & _changes(after_replay, after)):
            old, new = after_replay.get(name, {}), after.get(name, {})
            if self._is_visible_earlier(name):
                trace.replaced += [name + path for path, leaf in old.items() if _is_replaced(leaf, new.get(path))]
            if variables.find(name):  # not a log that only a hook or the loss names
                trace.assigned += [(name, path) for path in _assigned_paths(old, new)]

    def _is_visible_earlier(self, name: str) -> bool:
        """Returns whether an earlier stage runs code that can read a variable."""
        context, owner = self.context, name.rpartition(".")[0]
        if any(name == scope.name(key) for scope in context.variables.external for key in scope.read()):
            return True
        stages = context.partition.stages[: self.stage]
        earlier = (inner for stage in stages for module in stage.modules for inner in module.modules())
        return any(context.names[module] == owner for module in (*context.partition.spanning, *earlier))

    def _crosses(self, tensor: Tensor) -> bool:
        return not self._is_last and self.values.is_foreign(tensor)

    def _check_gradient(self, inputs: Any) -> None:
        tensors = tensors_among([inputs])
        if self.stage and any(isinstance(t, nn.Parameter) or self.values.is_foreign(t) for t in tensors):
            raise UsageError(
                f"{self.current_module or 'the model'} cannot be split, since it calls torch.autograd.grad for a "
                "value from before the split point, or for a parameter"
            )


def _without_activations(forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a block that a step would recompute, in no more memory. A gradient in the tracing run may have any value."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        with DisableTorchFunction():
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
            if is_plain and tensor.nbytes >= _LARGE_BYTES:
                return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return tensor.detach().detach

    with saved_tensors_hooks(pack, lambda make: make()):
        return forward(*args, **kwargs)


def _is_object(value: Any) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _carries_all(result: Any, tensors: Sequence[Tensor]) -> bool:
    """Returns whether a module's result can be sent, and holds all `tensors`, none of them with attributes."""
    try:
        with DisableTorchFunction():
            returned = {id(each) for tensor in tensors_in(result) for each in (tensor, tensor._base)}
    except UnsendableError:
        return False
    return all(id(tensor) in returned and not vars(tensor) for tensor in tensors)


def _is_replaced(old: Any, new: Any) -> bool:
    return isinstance(old, Tensor) and old is not new


def _assigned_paths(old: _Leaves, new: _Leaves) -> list[str]:
    """Returns where a variable got new values. Adding to a collection and drawing from a generator do not count."""

    def is_assigned(path: str) -> bool:
        one, other = old.get(path, ABSENT), new[path]
        in_place = type(one) is type(other) and type(one) in (Length, bytes)
        return not (in_place or same(one, other))

    if "" in new and is_assigned(""):
        return [""]
    return list(filter(is_assigned, new)) if old.keys() == new.keys() else []


def _changes(one: _State, other: _State) -> set[str]:
    def differ(old: _Leaves, new: _Leaves) -> bool:
        return len(old) != len(new) or not all(same(leaf, new.get(path, ABSENT)) for path, leaf in old.items())

    return {name for name in one.keys() | other.keys() if differ(one.get(name, {}), other.get(name, {}))}
