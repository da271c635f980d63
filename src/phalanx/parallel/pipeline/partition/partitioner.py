"""Splits a model into stages: at its `pipe_split()` marks, at named modules, or where the costs balance.

A stage is a segment of the model's own `forward`. It begins when a certain module is called or a mark is passed.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from torch import jit, nn

from phalanx.errors import ConfigError, UsageError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import is_hugging_face
from phalanx.parallel.pipeline.partition.balance import balanced_split_points
from phalanx.parallel.pipeline.partition.call_order import ModelPart, parts_in_call_order, parts_in_source_order
from phalanx.parallel.pipeline.partition.split_points import marked_modules

_EMBEDDING_COST = 1 / 8  # an embedding multiplies nothing, but its gradient and its update are as large as a head's


@dataclass(frozen=True)
class Stage:
    begins: str  # at this module or mark, in words
    modules: tuple[nn.Module, ...]  # those that lie wholly inside it
    parameters: tuple[nn.Parameter, ...]  # those that it is expected to read
    cost: float  # of its forward pass, in multiplied weights


@dataclass(frozen=True)
class Partition:
    stages: tuple[Stage, ...]
    starts: dict[nn.Module, int]  # the stage that a call of each module begins; empty if marks begin them
    spanning: frozenset[nn.Module]  # the modules that hold a split point


class Partitioner:
    """Finds the order of a model's parts once, and then splits them for any placement of stages."""

    def __init__(self, model: nn.Module, names: Sequence[str] | None) -> None:
        self._model, self._names = model, {module: name for name, module in model.named_modules()}
        if scripted := [name for module, name in self._names.items() if isinstance(module, jit.ScriptModule)]:
            raise UsageError(
                f"{scripted[0] or 'the model'} is TorchScript, which hides its calls; use the plain module"
            )
        self._parents = {child: module for module in reversed(self._names) for child in module.children()}
        self._parts: list[ModelPart] = []
        self._points: list[int] | None = None  # indices of parts
        marked = marked_modules(model) if names is None else []
        self._marked = self._ancestors(marked) | set(marked)
        if self._marked:
            self._parts = self._find_marks(marked[0])
            self._points = [index for index, part in enumerate(self._parts) if part is None] or None
        if names is not None:
            self._points = self._points_at(names)
        elif self._points is None:
            self._candidates = self._find_candidates()

    @property
    def fixed_stages(self) -> int | None:
        """The number of stages, if marks or names fix it."""
        return None if self._points is None else len(self._points) + 1

    @property
    def most_stages(self) -> int:
        return self.fixed_stages or len(self._candidates)

    def split(self, ranks: Sequence[int]) -> Partition:
        """Splits the model into one stage for each of `ranks`, between its blocks."""
        parts, points = self._parts, self._points
        if points is None:
            points = [self._candidates[place] for place in balanced_split_points(self._costs(), ranks)]
        segments = [parts[start:end] for start, end in pairwise([0, *points, len(parts)])]
        readers = [dict.fromkeys(p for part in segment for p in _parameters(part)) for segment in segments]
        reader = readers[0]
        for parameter in self._model.parameters():  # one that the dry run never met goes with its neighbour
            reader = next((found for found in readers if parameter in found), reader)
            reader[parameter] = None
        firsts = [first for point in points if isinstance(first := parts[point], nn.Module)]
        labels = [self._names[first] for first in firsts] or [f"mark {number + 1}" for number in range(len(points))]
        stages = [
            Stage(begin, tuple(p for p in segment if isinstance(p, nn.Module)), (*reader,), sum(map(_cost, segment)))
            for begin, segment, reader in zip(["the start", *labels], segments, readers, strict=True)
        ]
        spanning = self._ancestors(firsts) if firsts else self._marked
        return Partition(tuple(stages), self._starts(firsts), frozenset(spanning))

    def split_finer(self, ranks: Sequence[int], whole: Collection[nn.Module]) -> Partition | None:
        """Also splits in the middle of blocks, but not of the `whole` ones. Returns None if that does not help."""
        if self._points is not None:
            return None
        pieces: list[tuple[ModelPart, float]] = []  # where each begins, and its cost
        for place, cost in zip(self._candidates, self._costs(), strict=True):
            first = self._parts[place]
            front, back = ([], []) if first in whole else _halves(first)
            lead = sum(map(_cost, front))
            pieces += [(first, lead), (back[0], cost - lead)] if back else [(first, cost)]
        firsts = [pieces[index][0] for index in balanced_split_points([cost for _, cost in pieces], ranks)]
        if set(self._parts).issuperset(firsts):
            return None
        try:
            return Partitioner(self._model, [self._names[first] for first in firsts]).split(ranks)
        except ConfigError:  # the blocks share a half, so it marks no single place
            return None

    def _costs(self) -> list[float]:
        """Returns the cost from each candidate split point to the next."""
        return [
            sum(map(_cost, self._parts[start:end])) for start, end in pairwise([*self._candidates, len(self._parts)])
        ]

    def _find_marks(self, first: nn.Module) -> list[ModelPart]:
        try:
            return parts_in_call_order(self._model, self._marked, self._marked)
        except Exception as error:
            raise UsageError(
                f"the marks in {self._names[first] or 'the model'} cannot be found without an input, since forward "
                f"then fails with {type(error).__name__}: {error}; name modules in pipeline.split instead"
            ) from error

    def _ordered_parts(self, expanded: Collection[nn.Module]) -> list[ModelPart]:
        try:
            parts = parts_in_call_order(self._model, expanded, ())
        except Exception:  # code that needs real values
            parts = list(parts_in_source_order(self._model, expanded))
        return [part for part in parts if part is not None]

    def _points_at(self, names: Sequence[str]) -> list[int]:
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for name in names:
            if not name or name not in modules:
                close = get_close_matches(name, modules, 1) or [n for n in modules if n.endswith(f".{name}")]
                hint = f"; did you mean {close[0]}?" if close else ""
                raise ConfigError(f"pipeline.split: the model has no module {name!r}{hint}")
        expanded = self._ancestors(modules[name] for name in names)
        inner = [
            [p for p in parts_in_source_order(modules[name], expanded) if isinstance(p, nn.Module)] for name in names
        ]
        for name, found in zip(names, inner, strict=True):
            if not found:
                raise ConfigError(f"pipeline.split: {name} has no forward, so no stage can begin at it")
        firsts = [found[0] for found in inner]
        self._parts = self._ordered_parts(expanded)
        if not set(self._parts).issuperset(firsts):  # the dry run took another branch
            self._parts = list(parts_in_source_order(self._model, expanded))
        places = {part: index for index, part in reversed(list(enumerate(self._parts)))}
        for (before, one), (name, other) in pairwise(zip(names, firsts, strict=True)):
            if places[other] <= places[one]:
                raise ConfigError(
                    f"pipeline.split: {name} does not come after {before}; list them in the order they run"
                )
        return [places[first] for first in firsts]

    def _find_candidates(self) -> list[int]:
        """Returns where a stage may begin: at a block or after the last, and in a model without blocks at a layer."""
        layers = [module for module in self._names if not module._modules and _cost(module)]
        blocks = find_blocks(self._model)
        units = set(blocks if len(blocks) > 1 else layers) - {self._model}
        self._parts = self._ordered_parts(self._ancestors(units))
        last = max((index for index, part in enumerate(self._parts) if part in units), default=len(self._parts))
        places: dict[ModelPart, int] = {}
        for index, part in enumerate(self._parts):
            if part in units or (index > last and isinstance(part, nn.Module) and _cost(part)):
                places.setdefault(part, index)
        first_work = next((index for index, part in enumerate(self._parts) if _cost(part)), 0)
        return [0, *(index for index in places.values() if index > first_work)]

    def _starts(self, firsts: Sequence[nn.Module]) -> dict[nn.Module, int]:
        """Maps modules to the stage that they begin. If a forward skips a block or a tower, the next one does."""
        starts: dict[nn.Module, int] = {}
        listed = {module for module, parent in self._parents.items() if isinstance(parent, nn.ModuleList)}
        for stage, first in enumerate(firsts, 1):
            siblings = list(self._parents[first].children()) if first in listed else [first]
            point = next(index for index, part in enumerate(self._parts) if part is first)
            later = [*siblings[siblings.index(first) :], *listed.intersection(self._parts[point:])]
            earlier = set(self._parts[:point])
            starts |= {module: stage for module in later if module not in earlier}
        return starts | {first: stage for stage, first in enumerate(firsts, 1)}

    def _ancestors(self, modules: Iterable[nn.Module]) -> set[nn.Module]:
        found = set()
        for module in modules:
            while module in self._parents and (module := self._parents[module]) not in found:
                found.add(module)
        return found


def _halves(block: ModelPart) -> tuple[list[ModelPart], list[ModelPart]]:
    """Returns a transformer block's parts, divided ahead of its last large module and that one's norm; else nothing.

    Only Hugging Face's blocks show whether the model runs them under a checkpoint, which a split would break.
    """
    if isinstance(block, nn.Module) and is_hugging_face(block, "GradientCheckpointingLayer"):
        parts, least = list(parts_in_source_order(block, [block])), _cost(block) / 8
        large = [index for index, part in enumerate(parts) if isinstance(part, nn.Module) and _cost(part) > least]
        if len(large) > 1 and not block.gradient_checkpointing:
            before = parts[large[-1] - 1]
            middle = large[-1] - (isinstance(before, nn.Module) and 0 < _cost(before) <= least)
            return parts[:middle], parts[middle:]
    return [], []


def _parameters(part: ModelPart) -> Iterable[nn.Parameter]:
    return part.parameters() if isinstance(part, nn.Module) else () if part is None else [part]


def _cost(part: ModelPart) -> float:
    if not isinstance(part, nn.Module):
        return 0 if part is None else part.numel()
    own = sum(parameter.numel() for parameter in part.parameters(recurse=False))
    return own * (_EMBEDDING_COST if isinstance(part, nn.Embedding | nn.EmbeddingBag) else 1) + sum(
        map(_cost, part.children())
    )
