"""Gives each stage of a rank the Python state that it would have alone, and each backward pass that of its forward.

Every stage runs the top of `forward`, so two on one rank would count each micro-batch twice. Between calls the
script sees the state of the rank's last stage, and what it changes holds for all.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from phalanx.parallel.pipeline.replay.dataflow import Dataflow
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, everything, leaves
from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from phalanx.parallel.pipeline.replay.variables import ABSENT, Scope, Variables

_UNSET = Snapshot([ABSENT], bool)
View = dict[str, Snapshot]  # by a variable's name. An entry is replaced only when the variable changes


class StageStates:
    def __init__(self, variables: Variables, dataflow: Dataflow, stages: Sequence[int]) -> None:
        self._variables, self._dataflow, self._last = variables, dataflow, max(stages, default=0)
        self._views: dict[int, View] = {stage: {} for stage in (*stages, self._last)}
        self._shown: View = {}
        self._places: dict[str, tuple[Scope, str]] = {}
        self._moving: set[str] = set()  # what a forward pass has changed

    def show(self, stage: int | None = None) -> None:
        """By default the rank's last stage."""
        self._spread(self._notice())
        self._install(self._views[self._last if stage is None else stage])

    @contextmanager
    def forward(self, stage: int) -> Iterator[View]:
        """Afterwards, the view that it gave is for `backward`."""
        self.show(stage)
        left: View = {}
        yield left
        changes = self._notice()
        self._moving |= changes.keys()
        left |= self._shown
        self._views[stage] |= {n: held for n, held in changes.items() if self._dataflow.undone.get(n, 0) <= stage}

    @contextmanager
    def backward(self, left: View) -> Iterator[None]:
        """A recomputed block reads its attributes again, after later micro-batches have set them."""
        if not self._moving:
            yield
            return
        self._spread(self._notice())
        self._install(self._shown | {name: left.get(name, _UNSET) for name in self._moving})
        yield
        self._spread({name: held for name, held in self._notice().items() if name not in self._moving})

    def keep(self) -> Callable[[], None]:
        """Returns what undoes a run."""
        self.show()
        held, views = everything(self._variables), {stage: dict(view) for stage, view in self._views.items()}
        tensors = TensorValues(self._tensors(self._dataflow.writers))

        def undo() -> None:
            tensors.restore()
            held.restore()
            self._views, self._shown = views, dict(views[self._last])

        return undo

    def _tensors(self, names: Collection[str]) -> Iterable[object]:
        found = [*self._variables.model.named_buffers()] if names else []
        if not {name for name, _ in found}.issuperset(names):
            values = [(name, held.values[0]) for view in self._views.values() for name, held in view.items()]
            values += [(scope.name(key), v) for scope in self._variables.scopes for key, v in scope.read().items()]
            found += [(n + path, leaf) for n, value in values for path, leaf in leaves(value, self._variables.is_whole)]
        return (tensor for name, tensor in found if name in names)

    def _notice(self) -> View:
        """What has changed since it was shown."""
        variables, now = self._variables, dict.fromkeys(self._shown, ABSENT)
        followed = (variables.attributes[name] for name in self._dataflow.opened | self._dataflow.stateful)
        for scope in (*followed, *variables.outer):
            for key, value in scope.read().items():
                now[name := scope.name(key)], self._places[name] = value, (scope, key)
        changes = {
            name: Snapshot([value], variables.is_whole)
            for name, value in now.items()
            if (held := self._shown.get(name, _UNSET)).values[0] is not value or not held.intact()
        }
        self._shown |= changes
        return changes

    def _spread(self, changes: View) -> None:
        for view in self._views.values():
            view |= changes

    def _install(self, view: View) -> None:
        for name, shown in self._shown.items():
            if (held := view.get(name, _UNSET)) is not shown:
                if held.values[0] is not shown.values[0]:
                    scope, key = self._places[name]
                    scope.write(key, held.values[0])
                held.restore()
                self._shown[name] = held
