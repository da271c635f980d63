"""What a schedule knows of a model: where its stages are, which of them talk, and what they cost."""

from dataclasses import dataclass

from phalanx.parallel.pipeline.schedule.errors import ProgramError


@dataclass(frozen=True)
class StageGraph:
    """Says where the stages are and which exchange values. Each sends to the next, and gets gradients back."""

    ranks: tuple[int, ...]  # by stage
    skips: frozenset[tuple[int, int]] = frozenset()  # skip connections: further (source, target) pairs

    def __post_init__(self) -> None:
        if not self.ranks or set(self.ranks) != set(range(self.size)):
            raise ProgramError(f"every rank from 0 up needs a stage, but the stages are on ranks {self.ranks}")
        for source, target in self.skips:
            if not 0 <= source < target - 1 < self.stages - 1:
                raise ProgramError(f"from stage {source} to {target} is not a skip among {self.stages} stages")

    @property
    def stages(self) -> int:
        return len(self.ranks)

    @property
    def size(self) -> int:
        return max(self.ranks) + 1

    def sources(self, stage: int) -> tuple[int, ...]:
        """Returns the stages whose values `stage` reads, nearest first."""
        skips = sorted((source for source, target in self.skips if target == stage), reverse=True)
        return (stage - 1, *skips) if stage else ()

    def targets(self, stage: int) -> tuple[int, ...]:
        """Returns the stages that read the values of `stage`, nearest first."""
        skips = sorted(target for source, target in self.skips if source == stage)
        return (stage + 1, *skips) if stage + 1 < self.stages else ()

    def stages_of(self, rank: int) -> tuple[int, ...]:
        return tuple(stage for stage, owner in enumerate(self.ranks) if owner == rank)


@dataclass(frozen=True)
class Costs:
    """Holds estimated times, in any one unit. A whole `Backward` takes `backward + weights`."""

    forward: tuple[float, ...]  # by stage, as are the next two
    backward: tuple[float, ...]
    weights: tuple[float, ...]  # 0 where the backward cannot be split
    transfer: float = 0.0  # a message's latency
    finish: tuple[float, ...] = ()  # by rank, for `Reduce` and `Update` together
