"""The dataflow check: a trial run in which every live value reaches every later stage, and all uses are watched.

It finds which values and parameters each stage reads, and which modules act by a side route. Those are opened, so
that later stages replay their effects. Ordinary runs then send only what was found, and a use of anything else raises.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.autograd.graph import saved_tensors_hooks

from phalanx.errors import UsageError
from phalanx.model.tensor_calls import tensors_among
from phalanx.parallel.pipeline.replay.dataflow import Findings
from phalanx.parallel.pipeline.replay.op_observer import OpObserver
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, tensors_in
from phalanx.parallel.pipeline.replay.rng import python_draws
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, all_same, leaves, same, variables_kept
from phalanx.parallel.pipeline.replay.stage_forward import Call, ReplayContext, StageForward
from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from phalanx.parallel.pipeline.replay.values import StageMessage
from phalanx.parallel.pipeline.replay.variables import ABSENT, LIBRARIES, Scope, package_of

_State = dict[str, dict[str, Any]]  # by variable, and by the path in it


class TracingRun(StageForward):
    def __init__(
        self, setting: ReplayContext, stage: int, payload: StageMessage | None, absent: Collection[Tensor]
    ) -> None:
        super().__init__(setting, stage, {} if payload is None else dict.fromkeys(range(stage), payload))
        self.findings, self._absent = Findings(stage, opened=sorted(setting.suspects)), absent
        self._replayed: _State | None = None  # as the stage's own work found it

    def run(self, work: Callable[[Call], Any]) -> Any:
        """Leaves the model as it was."""
        variables, found = self.setting.variables, self.findings
        model = variables.model
        before, buffers = self._state(), dict(model.named_buffers())
        tensors = buffers | {n + path: t for n, at in before.items() for path, t in at.items() if isinstance(t, Tensor)}
        kept, ids = TensorValues(buffers.values()), set(map(id, tensors.values()))  # others are copied on first use
        on_use = lambda tensor: kept.keep(tensor) if id(tensor) in ids else None  # noqa: E731
        self._watch = OpObserver(
            dict(model.named_parameters()), self._absent, self._crosses, self._check_gradient, on_use
        )
        try:
            # Autograd gets aliases, so that a tensor is alive only if the model's code can still reach it.
            with variables_kept(variables), saved_tensors_hooks(Tensor.detach, lambda alias: alias):
                try:
                    with self._watch:
                        return super().run(work)
                finally:
                    written = kept.restore()
                    found.written = [n for n, b in model.named_buffers() if buffers.get(n, b) is not b]
                    found.written += [name for name, tensor in tensors.items() if id(tensor) in written]
                    self._compare(before, self._replayed or before, self._state())
        finally:
            read = self._watch.read
            found.began, found.writes_inputs = self.reached >= self.stage, any("@-1" in n for n in self.page.written)
            found.borrowed = [n for n, p in model.named_parameters() if id(p) in read and p in self._absent]
            found.read = [name for name, tensor in tensors.items() if id(tensor) in read]
            found.values = [self.values.route(name, v) for name, v in self.values.received.items() if id(v) in read]
            del self._watch

    def payload(self) -> StageMessage:
        values = self.values.received | {name: t for name, t in self.products.items() if t.layout == torch.strided}
        copies = {name: value.detach().clone() for name, value in values.items()}  # the reader may be on this rank
        return StageMessage(copies, {name for name, value in values.items() if value.requires_grad}, self.pages)

    def compute(self, module: nn.Module, forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._last:  # no later stage has to replay it
            return forward(*args, **kwargs)
        made, start, near = self._watch.made, len(self._watch.made), self.setting.variables.near
        before, draws = (
            Snapshot([*near(module), *args, *kwargs.values()], _is_object, only_watching=True),
            python_draws(),
        )
        result = forward(*args, **kwargs)
        changed = not (all_same(before.values, [*near(module), *args, *kwargs.values()]) and before.intact())
        del before
        made[start:] = [reference for reference in made[start:] if reference() is not None]
        try:
            with DisableTorchFunction():
                returned = {id(each) for tensor in tensors_in(result) for each in (tensor, tensor._base)}
        except UnsendableError:
            changed, returned = True, set()
        alive = [tensor for reference in made[start:] if (tensor := reference()) is not None]
        if changed or draws != python_draws() or any(id(tensor) not in returned or vars(tensor) for tensor in alive):
            self._open(self.stack)
        elif module._forward_hooks or not LIBRARIES.issuperset(map(package_of, module._forward_pre_hooks.values())):
            self._open(self.stack[:-1])  # hooks run around the module, and may keep what it takes or returns
        return result

    def cut_inside_closed(self) -> None:
        self._open(self.stack)

    def _begin(self) -> None:
        super()._begin()
        self._replayed = self._state() if self.stage else None

    def _open(self, modules: Sequence[nn.Module]) -> None:
        self.findings.opened = sorted({*self.findings.opened, *(self.setting.names[module] for module in modules)})

    def _state(self) -> _State:
        variables = self.setting.variables
        values = ((scope.name(key), value) for scope in variables.scopes for key, value in scope.read().items())
        return {name: dict(leaves(value, variables.is_whole)) for name, value in values}

    def _compare(self, before: _State, replayed: _State, after: _State) -> None:
        found, variables = self.findings, self.setting.variables
        changed, inherited = _changes(before, after), _changes(before, replayed)
        found.undone = sorted(inherited - changed)
        found.stateful = sorted({n.rpartition(".")[0] for n in changed | inherited} & variables.attributes.keys())
        for name in sorted(changed & _changes(replayed, after)) if self.stage else ():
            old, new = replayed.get(name, {}), after.get(name, {})
            if self._reaches_back(name, variables.outer):
                found.replaced += [name + path for path, t in old.items() if _is_replaced(t, new.get(path))]
            if self._reaches_back(name, variables.of_forward) and _is_new_state(old, new):  # not a hook's log
                found.kept_state.append(name)

    def _reaches_back(self, name: str, outer: Sequence[Scope]) -> bool:
        """Whether an earlier stage runs code that can read a variable."""
        setting, owner = self.setting, name.rpartition(".")[0]
        if any(name == scope.name(key) for scope in outer for key in scope.read()):
            return True
        earlier = (inner for s in setting.split.stages[: self.stage] for m in s.modules for inner in m.modules())
        return any(setting.names[module] == owner for module in (*setting.split.spanning, *earlier))

    def _crosses(self, tensor: Tensor) -> bool:
        return not self._last and self.values.is_foreign(tensor)

    def _check_gradient(self, inputs: Any) -> None:
        if self.stage and any(
            isinstance(t, nn.Parameter) or self.values.is_foreign(t) for t in tensors_among([inputs])
        ):
            raise UsageError(
                f"{self.setting.names[self.stack[-1]] or 'the model'} cannot be cut, since it calls "
                "torch.autograd.grad for a value from before the cut, or for a parameter"
            )


def _is_object(value: Any) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _is_replaced(old: Any, new: Any) -> bool:
    return isinstance(old, Tensor) and old is not new


def _is_new_state(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether a number or a tensor took the variable's place, or a number another's; collecting does not count."""
    if isinstance(new.get(""), Tensor) or type(new.get("")) in (int, float):
        return True
    return old.keys() == new.keys() and any(type(v) in (int, float) and not same(v, old[p]) for p, v in new.items())


def _changes(one: _State, other: _State) -> set[str]:
    def differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
        return len(old) != len(new) or not all(same(leaf, new.get(path, ABSENT)) for path, leaf in old.items())

    return {name for name in one.keys() | other.keys() if differ(one.get(name, {}), other.get(name, {}))}
