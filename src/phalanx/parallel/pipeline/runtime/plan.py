"""Decides, before any rank connects, which rank runs which stage and keeps which parameter."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from phalanx.config.engine import PipelineConfig
from phalanx.distributed.layout import Holders, parameter_names
from phalanx.errors import ConfigError
from phalanx.parallel.pipeline.partition.partitioner import Partition, Partitioner
from phalanx.parallel.pipeline.replay.split_backward import splittable_layers
from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, pipeline_training, place_stages, simulate

FILL = 4  # micro-batches for each rank of the pipeline, where the config leaves their size open
_MOST_SIMULATED = 64  # micro-batches, when layouts are compared
_HANDOVER = 0.01  # what a stage costs for being one, as a share of a rank's forward pass
_HALVING = 1.02  # how much faster a layout must be to earn a cut inside a block


@dataclass(frozen=True)
class PipelinePlan:
    split: Partition
    ranks: tuple[int, ...]  # by stage
    schedules: tuple[str, ...]  # those that may run it
    costs: Costs
    holders: Holders
    named: bool  # whether the config names the cuts

    @property
    def ties(self) -> list[tuple[int, ...]]:
        return sorted({ranks for parameter, ranks in self.holders.items() if parameter.requires_grad and ranks[1:]})

    @property
    def facts(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            f"stage {number}": f"from {stage.begins} on rank {rank}, with {len(stage.parameters)} parameters"
            for number, (stage, rank) in enumerate(zip(self.split.stages, self.ranks, strict=True))
        }


def plan_pipeline(model: nn.Module, config: PipelineConfig, recomputed: Collection[nn.Module]) -> PipelinePlan:
    splitter, size = Partitioner(model, None if config.split == "auto" else config.split), config.size
    wanted = SCHEDULES if config.schedule == "auto" else (config.schedule,)
    counts = (
        [splitter.fixed_stages] if splitter.fixed_stages else [n for n in (size, 2 * size) if n <= splitter.most_stages]
    )
    layouts: dict[tuple[int, ...], list[str]] = {}
    for count, schedule in ((count, schedule) for count in counts for schedule in wanted):
        looping_once = schedule == "interleaved" and count == size and (len(counts) > 1 or len(wanted) > 1)
        if (ranks := place_stages(schedule, size, count)) and not looping_once:
            layouts.setdefault(ranks, []).append(schedule)
    if not layouts:
        raise ConfigError(_misfit(config, splitter))
    transmitted, plans = _transmitted(model, config.shared_params), []
    for ranks, schedules in layouts.items():
        for split, handicap in ((splitter.split(ranks), 1.0), (splitter.split_finer(ranks, recomputed), _HALVING)):
            if split:
                costs, holders = _estimate(split, size, recomputed), _holders(split, ranks, transmitted)
                plans.append(
                    (PipelinePlan(split, ranks, tuple(schedules), costs, holders, config.split != "auto"), handicap)
                )
    if len(plans) == 1:
        return plans[0][0]
    return min(plans, key=lambda entry: _time(entry[0], min(FILL * size, _MOST_SIMULATED)) * entry[1])[0]


def _time(plan: PipelinePlan, micro_batches: int) -> float:
    programs = (pipeline_training(name, StageGraph(plan.ranks), micro_batches, plan.costs) for name in plan.schedules)
    return min(simulate(each, plan.costs).time for each in programs)


def _estimate(split: Partition, size: int, recomputed: Collection[nn.Module]) -> Costs:
    """A weight is multiplied once forward, once for the input's gradient and, if it trains, once for its own."""
    handover = _HANDOVER * sum(stage.cost for stage in split.stages) / size or 1
    forward, backward, weights = [], [], []
    for stage in split.stages:
        elements = sum(parameter.numel() for parameter in stage.parameters) or 1
        trains = sum(parameter.numel() for parameter in stage.parameters if parameter.requires_grad) / elements
        again = sum(p.numel() for m in stage.modules if m in recomputed for p in m.parameters())
        later = sum(layer.weight.numel() for layer in splittable_layers(stage.modules, recomputed))  # type: ignore[operator,misc]
        forward.append(stage.cost + handover)
        backward.append(max(stage.cost * (1 + trains) + again - later, stage.cost) + handover)
        weights.append(later)
    return Costs(tuple(forward), tuple(backward), tuple(weights))


def _transmitted(model: nn.Module, policy: str | Mapping[str, str]) -> Collection[nn.Parameter]:
    if isinstance(policy, str):
        return set(model.parameters()) if policy == "transmit" else ()
    if unknown := policy.keys() - dict(model.named_parameters(remove_duplicate=False)).keys():
        raise ConfigError(f"pipeline.shared_params: the model has no parameter {min(unknown)!r}")
    chosen = {p: {policy[name] for name in names if name in policy} for p, names in parameter_names(model).items()}
    for parameter, names in parameter_names(model).items():
        if len(chosen[parameter]) > 1:
            raise ConfigError(f"pipeline.shared_params: {' and '.join(names)} are one parameter, with two policies")
    return {parameter for parameter, policies in chosen.items() if "transmit" in policies}


def _holders(split: Partition, ranks: tuple[int, ...], transmitted: Collection[nn.Parameter]) -> Holders:
    readers: dict[nn.Parameter, list[int]] = {}
    for stage, rank in zip(split.stages, ranks, strict=True):
        for parameter in stage.parameters:
            readers.setdefault(parameter, []).append(rank)
    return {p: tuple(found[:1] if p in transmitted else sorted(set(found))) for p, found in readers.items()}


def _misfit(config: PipelineConfig, splitter: Partitioner) -> str:
    size, schedule = config.size, config.schedule
    need = {"zbv": f"{2 * size}", "interleaved": f"a multiple of {size}", "auto": f"a multiple of {size}"}
    needs = f"schedule {schedule} on {size} ranks needs {need.get(schedule, size)}"
    if splitter.fixed_stages:
        maker = "the model's pipe_split() marks make" if config.split == "auto" else "pipeline.split makes"
        return f"pipeline.size: {maker} {splitter.fixed_stages} stages, and {needs}"
    return (
        f"pipeline.size: the model's blocks make at most {splitter.most_stages} stages, and {needs}; "
        "use fewer ranks, or name smaller modules in pipeline.split"
    )
