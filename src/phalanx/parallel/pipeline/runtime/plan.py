"""Decides, before any rank connects, which rank runs which stage and keeps which parameter."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product

from torch import nn

from phalanx.config.engine import PipelineConfig
from phalanx.distributed.layout import Holders, parameter_names
from phalanx.errors import ConfigError
from phalanx.parallel.pipeline.partition.partitioner import Partition, Partitioner
from phalanx.parallel.pipeline.replay.split_backward import splittable_layers
from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, pipeline_training, place_stages, simulate

MICRO_BATCHES_PER_RANK = 4  # micro-batches for each rank of the pipeline, where the config leaves their size open
_MOST_SIMULATED = 64  # micro-batches, when layouts are compared
_STAGE_OVERHEAD = 0.01  # the fixed cost of a stage, as a share of a rank's forward pass
_INSIDE_BLOCK_PENALTY = 1.02  # how much faster a plan must be to justify a split point inside a block


@dataclass(frozen=True)
class PipelinePlan:
    split: Partition
    ranks: tuple[int, ...]  # by stage
    schedules: tuple[str, ...]  # those that may run it
    costs: Costs
    holders: Holders
    explicit: bool  # whether the config names the split points

    @property
    def ties(self) -> list[tuple[int, ...]]:
        """The sets of ranks that replicate a trainable parameter, and so must all-reduce its gradient."""
        return sorted(
            {ranks for parameter, ranks in self.holders.items() if parameter.requires_grad and len(ranks) > 1}
        )

    @property
    def facts(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            f"stage {number}": f"from {stage.begins} on rank {rank}, with {len(stage.parameters)} parameters"
            for number, (stage, rank) in enumerate(zip(self.split.stages, self.ranks, strict=True))
        }


def plan_pipeline(model: nn.Module, config: PipelineConfig, recomputed: Collection[nn.Module]) -> PipelinePlan:
    """Partitions the model for each placement that the config allows, and returns the plan that simulates fastest."""
    explicit = config.split != "auto"
    partitioner = Partitioner(model, None if config.split == "auto" else config.split)
    placements = _placements(config, partitioner)
    if not placements:
        raise ConfigError(_describe_mismatch(config, partitioner))
    transmitted = _transmitted(model, config.shared_params)
    plans = []
    for ranks, schedules in placements.items():
        between_blocks, inside_blocks = partitioner.split(ranks), partitioner.split_finer(ranks, recomputed)
        for partition, penalty in ((between_blocks, 1.0), (inside_blocks, _INSIDE_BLOCK_PENALTY)):
            if partition:
                costs, holders = _estimate(partition, config.size, recomputed), _holders(partition, ranks, transmitted)
                plans.append((PipelinePlan(partition, ranks, tuple(schedules), costs, holders, explicit), penalty))
    if len(plans) == 1:
        return plans[0][0]
    micro_batches = min(MICRO_BATCHES_PER_RANK * config.size, _MOST_SIMULATED)
    return min(plans, key=lambda entry: _time(entry[0], micro_batches) * entry[1])[0]


def _placements(config: PipelineConfig, partitioner: Partitioner) -> dict[tuple[int, ...], list[str]]:
    """Returns each possible placement of stages on ranks, with the schedules that can run it."""
    size, names = config.size, list(SCHEDULES) if config.schedule == "auto" else [config.schedule]
    if partitioner.fixed_stages:
        counts = [partitioner.fixed_stages]
    else:
        wanted = {size, *(size * SCHEDULES[name].stages_per_rank for name in names)}
        counts = sorted(count for count in wanted if count <= partitioner.most_stages)
    has_choice = len(counts) > 1 or len(names) > 1
    placements: dict[tuple[int, ...], list[str]] = {}
    for count, name in product(counts, names):
        if has_choice and count == size and SCHEDULES[name].stages_per_rank > 1:
            continue  # with a single stage per rank, interleaving gains nothing
        if ranks := place_stages(name, size, count):
            placements.setdefault(ranks, []).append(name)
    return placements


def _time(plan: PipelinePlan, micro_batches: int) -> float:
    programs = (pipeline_training(name, StageGraph(plan.ranks), micro_batches, plan.costs) for name in plan.schedules)
    return min(simulate(each, plan.costs).time for each in programs)


def _estimate(partition: Partition, size: int, recomputed: Collection[nn.Module]) -> Costs:
    """Estimates the stages' costs: a matmul in forward, one for the input's gradient, and one for the weight's."""
    overhead = _STAGE_OVERHEAD * sum(stage.cost for stage in partition.stages) / size or 1
    forward, backward, weights = [], [], []
    for stage in partition.stages:
        elements = sum(parameter.numel() for parameter in stage.parameters) or 1
        trainable = sum(parameter.numel() for parameter in stage.parameters if parameter.requires_grad) / elements
        recompute = sum(p.numel() for m in stage.modules if m in recomputed for p in m.parameters())
        deferred = sum(layer.weight.numel() for layer in splittable_layers(stage.modules, recomputed))  # type: ignore[operator,misc]
        forward.append(stage.cost + overhead)
        backward.append(max(stage.cost * (1 + trainable) + recompute - deferred, stage.cost) + overhead)
        weights.append(deferred)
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


def _holders(partition: Partition, ranks: tuple[int, ...], transmitted: Collection[nn.Parameter]) -> Holders:
    readers: dict[nn.Parameter, list[int]] = {}
    for stage, rank in zip(partition.stages, ranks, strict=True):
        for parameter in stage.parameters:
            readers.setdefault(parameter, []).append(rank)
    return {p: tuple(found[:1] if p in transmitted else sorted(set(found))) for p, found in readers.items()}


def _describe_mismatch(config: PipelineConfig, partitioner: Partitioner) -> str:
    size, name = config.size, config.schedule
    if name == "auto" or SCHEDULES[name].any_stages_per_rank:
        needs = f"schedule {name} on {size} ranks needs a multiple of {size}"
    else:
        needs = f"schedule {name} on {size} ranks needs {size * SCHEDULES[name].stages_per_rank}"
    if partitioner.fixed_stages:
        maker = "the model's pipe_split() marks make" if config.split == "auto" else "pipeline.split makes"
        return f"pipeline.size: {maker} {partitioner.fixed_stages} stages, and {needs}"
    return (
        f"pipeline.size: the model's blocks make at most {partitioner.most_stages} stages, and {needs}; "
        "use fewer ranks, or name smaller modules in pipeline.split"
    )
