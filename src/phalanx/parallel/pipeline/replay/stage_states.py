"""Gives each stage of a rank the Python state that it would have alone, and each backward that of its forward.

Every stage runs the top of `forward`, so two on one rank would count each micro-batch twice. Between calls the
script sees the state of the rank's last stage, and what it changes holds for all.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from phalanx.parallel.pipeline.replay.dataflow import Dataflow
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, leaves, snapshot_variables
from phalanx.parallel.pipeline.replay.stale_state import guard_stale_state
from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from phalanx.parallel.pipeline.replay.variables import ABSENT, Scope, Variables

_UNSET = Snapshot([ABSENT], bool)
PythonState = dict[str, Snapshot]  # by a variable's name. An entry is replaced only when the variable changes


class StageStates:
    """Keeps a state for each stage of a rank, and swaps it into the model's variables when the stage runs."""

    def __init__(self, variables: Variables, dataflow: Dataflow, stages: Sequence[int]) -> None:
        self._variables, self._dataflow, self._last = variables, dataflow, max(stages, default=0)
        self._states: dict[int, PythonState] = {stage: {} for stage in (*stages, self._last)}
        self._active: PythonState = {}
        self._places: dict[str, tuple[Scope, str]] = {}
        self._changed_by_forward: set[str] = set()

    def activate(self, stage: int | None = None) -> None:
        """Swaps a stage's state in: by default that of the rank's last stage."""
        self._apply_to_all(self._collect_changes())
        self._install(self._states[self._last if stage is None else stage])

    @contextmanager
    def forward(self, stage: int) -> Iterator[PythonState]:
        """Runs a forward in a stage's state. On exit, what it yielded holds the state to give to `backward`."""
        self.activate(stage)
        after_forward: PythonState = {}
        with guard_stale_state(self._variables, self._dataflow.setters.items(), stage):
            yield after_forward
        changes, undone = self._collect_changes(), self._dataflow.undone
        self._changed_by_forward |= changes.keys()
        after_forward |= self._active
        self._states[stage] |= {name: saved for name, saved in changes.items() if undone.get(name, 0) <= stage}

    @contextmanager
    def backward(self, after_forward: PythonState) -> Iterator[None]:
        """Runs a backward in the state that its forward left, since a recomputed block reads its attributes again."""
        changed = self._changed_by_forward
        if not changed:
            yield
            return
        self._apply_to_all(self._collect_changes())
        self._install(self._active | {name: after_forward.get(name, _UNSET) for name in changed})
        yield
        self._apply_to_all({name: saved for name, saved in self._collect_changes().items() if name not in changed})

    def save(self) -> Callable[[], None]:
        """Saves all stages' states, and returns a function that restores them."""
        self.activate()
        snapshot, states = (
            snapshot_variables(self._variables),
            {stage: dict(state) for stage, state in self._states.items()},
        )
        tensors = TensorValues(self._tensors_named(self._dataflow.writers))

        def restore() -> None:
            tensors.restore()
            snapshot.restore()
            self._states, self._active = states, dict(states[self._last])

        return restore

    def _tensors_named(self, names: Collection[str]) -> Iterable[object]:
        variables = self._variables
        found = [*variables.model.named_buffers()] if names else []
        if not {name for name, _ in found}.issuperset(names):
            values = [(name, saved.values[0]) for state in self._states.values() for name, saved in state.items()]
            values += variables.named_values()
            found += [(name + path, leaf) for name, value in values for path, leaf in leaves(value, variables.is_whole)]
        return (tensor for name, tensor in found if name in names)

    def _collect_changes(self) -> PythonState:
        """Returns the variables that have changed since the active state was recorded, and records them in it."""
        variables, current = self._variables, dict.fromkeys(self._active, ABSENT)
        followed = (variables.attributes[name] for name in self._dataflow.inlined | self._dataflow.stateful)
        for scope in (*followed, *variables.external):
            for key, value in scope.read().items():
                name = scope.name(key)
                current[name], self._places[name] = value, (scope, key)
        changes = {}
        for name, value in current.items():
            saved = self._active.get(name, _UNSET)
            if saved.values[0] is not value or not saved.unchanged():
                changes[name] = Snapshot([value], variables.is_whole)
        self._active |= changes
        return changes

    def _apply_to_all(self, changes: PythonState) -> None:
        for state in self._states.values():
            state |= changes

    def _install(self, state: PythonState) -> None:
        for name, active in self._active.items():
            if (saved := state.get(name, _UNSET)) is not active:
                if saved.values[0] is not active.values[0]:
                    scope, key = self._places[name]
                    scope.write(key, saved.values[0])
                saved.restore()
                self._active[name] = saved
