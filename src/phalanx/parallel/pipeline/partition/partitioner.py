"""Cuts a model into stages: at its marks, at named modules, or where the costs balance.

A stage is a stretch of the model's own `forward`. It begins when a certain module is called or a mark is passed.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from torch import jit, nn

from phalanx.errors import ConfigError, UsageError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import is_hugging_face
from phalanx.parallel.pipeline.partition.balance import balanced_cuts
from phalanx.parallel.pipeline.partition.call_order import Part, as_run, as_written
from phalanx.parallel.pipeline.partition.split_points import marked_modules

_LOOKUP = 1 / 8  # an embedding multiplies nothing, but its gradient and its update are as large as a head's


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
    spanning: frozenset[nn.Module]  # those that hold a cut


class Partitioner:
    def __init__(self, model: nn.Module, names: Sequence[str] | None) -> None:
        self._model, self._names = model, {module: name for name, module in model.named_modules()}
        if scripted := [name for module, name in self._names.items() if isinstance(module, jit.ScriptModule)]:
            raise UsageError(
                f"{scripted[0] or 'the model'} is TorchScript, which hides its calls; use the plain module"
            )
        self._parents = {child: module for module in reversed(self._names) for child in module.children()}
        self._parts: list[Part] = []
        self._cuts: list[int] | None = None  # indices of parts
        self._marked = self._around(marked := [] if names is not None else marked_modules(model)) | set(marked)
        if self._marked:
            self._parts = self._rehearse_marks(marked[0])
            self._cuts = [index for index, part in enumerate(self._parts) if part is None] or None
        if names is not None:
            self._cuts = self._cuts_at(names)
        elif self._cuts is None:
            self._places = self._find_places()

    @property
    def fixed_stages(self) -> int | None:
        """How many the marks or names make."""
        return None if self._cuts is None else len(self._cuts) + 1

    @property
    def most_stages(self) -> int:
        return self.fixed_stages or len(self._places)

    def split(self, ranks: Sequence[int]) -> Partition:
        """Into one stage for each of `ranks`."""
        parts, cuts = self._parts, self._cuts
        if cuts is None:
            cuts = [self._places[place] for place in balanced_cuts(self._costs(), ranks)]
        stretches = [parts[start:end] for start, end in pairwise([0, *cuts, len(parts)])]
        readers = [dict.fromkeys(p for part in stretch for p in _parameters(part)) for stretch in stretches]
        reader = readers[0]
        for parameter in self._model.parameters():  # one that the rehearsal never met goes with its neighbour
            reader = next((found for found in readers if parameter in found), reader)
            reader[parameter] = None
        firsts = [first for cut in cuts if isinstance(first := parts[cut], nn.Module)]
        begins = ["the start", *([self._names[first] for first in firsts] or map("mark {}".format, range(1, 999)))]
        stages = [
            Stage(begin, tuple(p for p in stretch if isinstance(p, nn.Module)), (*reader,), sum(map(_cost, stretch)))
            for begin, stretch, reader in zip(begins, stretches, readers, strict=False)
        ]
        return Partition(
            tuple(stages), self._starts(firsts), frozenset(self._around(firsts) if firsts else self._marked)
        )

    def split_finer(self, ranks: Sequence[int], whole: Collection[nn.Module]) -> Partition | None:
        """With cuts also in the middle of blocks, but not of the `whole` ones. None if no such cut helps."""
        if self._cuts is not None:
            return None
        pieces: list[tuple[Part, float]] = []  # where each begins, and its cost
        for place, cost in zip(self._places, self._costs(), strict=True):
            first = self._parts[place]
            front, back = ([], []) if first in whole else _halves(first)
            lead = sum(map(_cost, front))
            pieces += [(first, lead), (back[0], cost - lead)] if back else [(first, cost)]
        firsts = [pieces[index][0] for index in balanced_cuts([cost for _, cost in pieces], ranks)]
        if set(self._parts).issuperset(firsts):
            return None
        try:
            return Partitioner(self._model, [self._names[first] for first in firsts]).split(ranks)
        except ConfigError:  # the blocks share a half, so it marks no single place
            return None

    def _costs(self) -> list[float]:
        """From each place to the next."""
        return [sum(map(_cost, self._parts[start:end])) for start, end in pairwise([*self._places, len(self._parts)])]

    def _rehearse_marks(self, first: nn.Module) -> list[Part]:
        try:
            return as_run(self._model, self._marked, self._marked)
        except Exception as error:
            raise UsageError(
                f"the marks in {self._names[first] or 'the model'} cannot be found without an input, since forward "
                f"then fails with {type(error).__name__}: {error}; name modules in pipeline.split instead"
            ) from error

    def _outline(self, opened: Collection[nn.Module]) -> list[Part]:
        try:
            parts = as_run(self._model, opened, ())
        except Exception:  # code that needs real values
            parts = list(as_written(self._model, opened))
        return [part for part in parts if part is not None]

    def _cuts_at(self, names: Sequence[str]) -> list[int]:
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for name in names:
            if not name or name not in modules:
                close = get_close_matches(name, modules, 1) or [n for n in modules if n.endswith(f".{name}")]
                hint = f"; did you mean {close[0]}?" if close else ""
                raise ConfigError(f"pipeline.split: the model has no module {name!r}{hint}")
        opened = self._around(modules[name] for name in names)
        inner = [[p for p in as_written(modules[name], opened) if isinstance(p, nn.Module)] for name in names]
        for name, found in zip(names, inner, strict=True):
            if not found:
                raise ConfigError(f"pipeline.split: {name} has no forward, so no stage can begin at it")
        firsts = [found[0] for found in inner]
        self._parts = self._outline(opened)
        if not set(self._parts).issuperset(firsts):  # the rehearsal took another branch
            self._parts = list(as_written(self._model, opened))
        places = {part: index for index, part in reversed(list(enumerate(self._parts)))}
        for (before, one), (name, other) in pairwise(zip(names, firsts, strict=True)):
            if places[other] <= places[one]:
                raise ConfigError(
                    f"pipeline.split: {name} does not come after {before}; list them in the order they run"
                )
        return [places[first] for first in firsts]

    def _find_places(self) -> list[int]:
        """Where a stage may begin: at a block, or after the last. A model without blocks is cut at its layers."""
        layers = [module for module in self._names if not module._modules and _cost(module)]
        blocks = find_blocks(self._model)
        units = set(blocks if len(blocks) > 1 else layers) - {self._model}
        self._parts = self._outline(self._around(units))
        last = max((index for index, part in enumerate(self._parts) if part in units), default=len(self._parts))
        places: dict[Part, int] = {}
        for index, part in enumerate(self._parts):
            if part in units or (index > last and isinstance(part, nn.Module) and _cost(part)):
                places.setdefault(part, index)
        first_work = next((index for index, part in enumerate(self._parts) if _cost(part)), 0)
        return [0, *(index for index in places.values() if index > first_work)]

    def _starts(self, firsts: Sequence[nn.Module]) -> dict[nn.Module, int]:
        """A pass may drop a block or a whole tower, and then the next block that it calls begins the stage."""
        starts: dict[nn.Module, int] = {}
        listed = {module for module, parent in self._parents.items() if isinstance(parent, nn.ModuleList)}
        for stage, first in enumerate(firsts, 1):
            siblings = list(self._parents[first].children()) if first in listed else [first]
            cut = next(index for index, part in enumerate(self._parts) if part is first)
            later = [*siblings[siblings.index(first) :], *listed.intersection(self._parts[cut:])]
            earlier = set(self._parts[:cut])
            starts |= {module: stage for module in later if module not in earlier}
        return starts | {first: stage for stage, first in enumerate(firsts, 1)}

    def _around(self, modules: Iterable[nn.Module]) -> set[nn.Module]:
        found = set()
        for module in modules:
            while module in self._parents and (module := self._parents[module]) not in found:
                found.add(module)
        return found


def _halves(block: Part) -> tuple[list[Part], list[Part]]:
    """A transformer's block, parted ahead of its last large module and that one's norm; else nothing.

    Only Hugging Face's blocks show whether the model runs them under a checkpoint, which a cut would break.
    """
    if isinstance(block, nn.Module) and is_hugging_face(block, "GradientCheckpointingLayer"):
        parts, least = list(as_written(block, [block])), _cost(block) / 8
        large = [index for index, part in enumerate(parts) if isinstance(part, nn.Module) and _cost(part) > least]
        if len(large) > 1 and not block.gradient_checkpointing:
            before = parts[large[-1] - 1]
            middle = large[-1] - (isinstance(before, nn.Module) and 0 < _cost(before) <= least)
            return parts[:middle], parts[middle:]
    return [], []


def _parameters(part: Part) -> Iterable[nn.Parameter]:
    return part.parameters() if isinstance(part, nn.Module) else () if part is None else [part]


def _cost(part: Part) -> float:
    if not isinstance(part, nn.Module):
        return 0 if part is None else part.numel()
    own = sum(parameter.numel() for parameter in part.parameters(recurse=False))
    return own * (_LOOKUP if isinstance(part, nn.Embedding | nn.EmbeddingBag) else 1) + sum(map(_cost, part.children()))
