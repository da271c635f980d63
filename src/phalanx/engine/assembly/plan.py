"""What a rank can decide, and refuse, before it connects to the others. It leaves the model as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from phalanx.config import Config
from phalanx.engine.initialization import check_sources
from phalanx.model.blocks import find_blocks
from phalanx.model.recompute import recomputers
from phalanx.model.tiles import require_tileable
from phalanx.optim.groups import Optimizers
from phalanx.parallel.context import ContextPlan, plan_context
from phalanx.parallel.expert import ExpertPlan, plan_experts
from phalanx.parallel.pipeline.runtime import MICRO_BATCHES_PER_RANK, plan_pipeline
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.tensor import TensorPlan, plan_tensor
from phalanx.parallel.zero import check_model


@dataclass(frozen=True)
class EnginePlan:
    model: nn.Module
    config: Config
    optimizers: Optimizers
    trains: bool
    tensor: TensorPlan
    expert: ExpertPlan
    pipeline: PipelinePlan | None
    recomputed: Mapping[nn.Module, Callable[..., Any]]
    facts: Mapping[str, str]  # which must be the same on all ranks
    context: ContextPlan

    @property
    def tiled(self) -> list[nn.Module]:
        """The blocks whose MLPs may run in tiles. A pipeline looks into any block that it does not recompute whole."""
        if self.pipeline:
            return [block for block in self.recomputed if block not in self.pipeline.split.spanning]
        return find_blocks(self.model) or [self.model]

    @property
    def micro_batches(self) -> tuple[int | None, int]:
        """The samples in a micro-batch, and how many micro-batches to make where that is None."""
        return self.config.micro_batch_size, MICRO_BATCHES_PER_RANK * self.config.pipeline.size if self.pipeline else 1


def plan_engine(
    model: nn.Module,
    config: Config,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    scheduler: Any,
    weights: object,
    init: object,
) -> EnginePlan:
    facts = check_model(model, config.zero.stage)
    facts |= check_sources(model, weights=weights is not None, init=init is not None)
    in_parts = config.splits_model or config.zero.stage > 0 or config.zero.offload_optimizer == "disk"
    parameters = list(model.parameters())
    optimizers = Optimizers(optimizer, scheduler, parameters, in_parts=in_parts, moments=config.optimizer_state)
    recomputed = recomputers(model, config.activation_checkpointing) if config.activation_checkpointing else {}
    require_tileable(config)
    expert = plan_experts(model, config.expert.size, config.tensor.size)
    tensor = plan_tensor(model, config.tensor, expert.splits) if config.tensor.size > 1 else TensorPlan(1)
    pipeline = plan_pipeline(model, config.pipeline, recomputed) if config.pipeline.size > 1 else None
    facts |= pipeline.facts if pipeline else {}
    if pipeline:
        expert.require_whole_in_stages(pipeline.holders)
    context = plan_context(model) if config.context.size > 1 else ContextPlan()
    return EnginePlan(model, config, optimizers, bool(optimizer), tensor, expert, pipeline, recomputed, facts, context)
