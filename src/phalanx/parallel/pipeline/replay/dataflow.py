"""What the surveys of a model have found. It only grows, and is the same on all ranks of a pipeline."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from phalanx.errors import UsageError
from phalanx.parallel.pipeline.replay.values import Route


@dataclass
class Findings:
    """One stage's, as JSON values. A kept tensor is a buffer, or one that a variable held before the run."""

    stage: int
    began: bool = True
    values: list[Route] = field(default_factory=list)  # that it read
    borrowed: list[str] = field(default_factory=list)  # parameters that it read, and its rank lacks
    opened: list[str] = field(default_factory=list)
    writes_inputs: bool = False
    read: list[str] = field(default_factory=list)  # kept tensors
    written: list[str] = field(default_factory=list)  # those that it changed in place, and buffers that it assigned
    replaced: list[str] = field(default_factory=list)  # those whose variables it gave another value
    stateful: list[str] = field(default_factory=list)  # modules whose attributes changed
    undone: list[str] = field(default_factory=list)  # variables that earlier stages changed, and it put back
    kept_state: list[str] = field(default_factory=list)  # variables that it set, and earlier stages never see


class Dataflow:
    def __init__(self, opened: Iterable[str], borrowed: Iterable[tuple[str, int]]) -> None:
        self.opened = set(opened)
        self.borrowed = set(borrowed)  # a parameter's name, and a stage that reads it on a rank that lacks it
        self.routes: defaultdict[tuple[int, int], dict[str, str]] = defaultdict(dict)  # by source and target
        self.writes_inputs = False
        self.stateful: set[str] = set()
        self.undone: dict[str, int] = {}  # the stage that puts each variable back; earlier ones do as it would
        self.writers: dict[str, int] = {}  # of kept tensors
        self._replacers: dict[str, int] = {}
        self._users: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def skips(self) -> frozenset[tuple[int, int]]:
        return frozenset((source, target) for source, target in self.routes if target > source + 1)

    @property
    def size(self) -> int:
        return len(self.opened) + len(self.borrowed) + sum(map(len, self.routes.values()))

    def widen(self, findings: Sequence[Findings]) -> bool:
        """Whether the survey found something that it lacked itself, and so must be repeated."""
        size = self.size
        self.opened.update(name for found in findings for name in found.opened)
        self.borrowed.update((name, found.stage) for found in findings for name in found.borrowed)
        return self.size > size

    def learn(self, findings: Sequence[Findings]) -> None:
        """From a survey that lacked nothing, or from what an ordinary run came upon."""
        for found in findings:
            for name, source, description in found.values:
                self.routes[source, found.stage][name] = description
            self.writes_inputs |= found.writes_inputs
            self.stateful.update(found.stateful)
            self.undone |= dict.fromkeys(found.undone, found.stage)
            self.writers |= dict.fromkeys(found.written, found.stage)
            self._replacers |= dict.fromkeys(found.replaced, found.stage)
            for name in (*found.read, *found.written):
                self._users[name].add(found.stage)
        clashes = [(name, writer, self._users[name] - {writer}) for name, writer in self.writers.items()]
        # A later stage replays an earlier one's assignment, so only the other way is a fault.
        clashes += [(name, stage, self._users[name] & {*range(stage)}) for name, stage in self._replacers.items()]
        for name, writer, others in clashes:
            if others:
                raise UsageError(
                    f"the model cannot be cut here, since stage {writer} changes {name} and stage {min(others)} uses "
                    "it too; choose cuts that leave both uses in one stage"
                )
