"""Accumulates what the tracing runs of a model have found. It only grows, and is the same on all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from phalanx.errors import UsageError
from phalanx.parallel.pipeline.replay.values import Route


@dataclass
class StageTrace:
    """Holds what was observed of one stage, as JSON values.

    A state tensor is a buffer, or a tensor that a variable held before the run.
    """

    stage: int
    began: bool = True  # whether `forward` came to the stage's split point
    values: list[Route] = field(default_factory=list)  # earlier stages' values that it read
    transmitted: list[str] = field(default_factory=list)  # parameters that it read, and its rank lacks
    inlined: list[str] = field(default_factory=list)  # modules that hold a split point or have side effects
    writes_inputs: bool = False
    read: list[str] = field(default_factory=list)  # state tensors
    written: list[str] = field(default_factory=list)  # those that it changed in place, and buffers that it assigned
    replaced: list[str] = field(default_factory=list)  # those whose variables it gave another value
    stateful: list[str] = field(default_factory=list)  # modules whose attributes changed
    undone: list[str] = field(default_factory=list)  # variables that earlier stages changed, and it put back
    assigned: list[tuple[str, str]] = field(default_factory=list)  # variables that it set, each with a path in it


class Dataflow:
    """Says what must travel between the stages, and which stage changes which state."""

    def __init__(self, inlined: Iterable[str], transmitted: Iterable[tuple[str, int]]) -> None:
        self.inlined = set(inlined)
        self.transmitted = set(transmitted)  # a parameter's name, and a stage that reads it on a rank that lacks it
        self.routes: defaultdict[tuple[int, int], dict[str, str]] = defaultdict(dict)  # by source and target
        self.writes_inputs = False
        self.stateful: set[str] = set()
        self.undone: dict[str, int] = {}  # the stage that puts each variable back; earlier ones do as it would
        self.writers: dict[str, int] = {}  # of state tensors
        self.setters: dict[tuple[str, str], int] = {}  # the last stage that sets a variable, by its name and a path
        self._replacers: dict[str, int] = {}
        self._users: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def skips(self) -> frozenset[tuple[int, int]]:
        return frozenset((source, target) for source, target in self.routes if target > source + 1)

    @property
    def size(self) -> int:
        """A count that grows whenever a run that failed for lack of something may now succeed."""
        return len(self.inlined) + len(self.transmitted) + sum(map(len, self.routes.values()))

    def add_requirements(self, traces: Sequence[StageTrace]) -> bool:
        """Adds the inlined modules and transmitted parameters. Returns whether any is new, so the run must repeat."""
        size = self.size
        self.inlined.update(name for trace in traces for name in trace.inlined)
        self.transmitted.update((name, trace.stage) for trace in traces for name in trace.transmitted)
        return self.size > size

    def update(self, traces: Sequence[StageTrace]) -> None:
        """Adds what a complete tracing run or an ordinary run observed. Raises if stages share a state tensor."""
        for trace in traces:
            for name, source, description in trace.values:
                self.routes[source, trace.stage][name] = description
            self.writes_inputs |= trace.writes_inputs
            self.stateful.update(trace.stateful)
            self.undone |= dict.fromkeys(trace.undone, trace.stage)
            self.writers |= dict.fromkeys(trace.written, trace.stage)
            self._replacers |= dict.fromkeys(trace.replaced, trace.stage)
            for name, path in trace.assigned:
                self.setters[name, path] = max(trace.stage, self.setters.get((name, path), 0))
            for name in (*trace.read, *trace.written):
                self._users[name].add(trace.stage)
        conflicts = [(name, writer, self._users[name] - {writer}) for name, writer in self.writers.items()]
        # A later stage replays an earlier one's assignment, so only the other direction is a conflict.
        conflicts += [(name, stage, self._users[name] & {*range(stage)}) for name, stage in self._replacers.items()]
        for name, writer, others in conflicts:
            if others:
                raise UsageError(
                    f"the model cannot be split here, since stage {writer} changes {name} and stage {min(others)} "
                    "uses it too; choose split points that leave both uses in one stage"
                )
