"""Describes the stages and what travels between them, for `print(engine)`."""

from collections.abc import Iterator

from torch import nn

from phalanx.distributed.layout import parameter_names
from phalanx.parallel.pipeline.replay.values import display_name
from phalanx.parallel.pipeline.runtime.driver import PipelineRuntime


def layout_lines(model: nn.Module, pipeline_runtime: PipelineRuntime, ranks_per_stage: int) -> Iterator[str]:
    plan, dataflow, schedule = pipeline_runtime.plan, pipeline_runtime.dataflow, pipeline_runtime.schedule
    modules, names = {module: name for name, module in model.named_modules()}, parameter_names(model)
    yield f"pipeline of {len(plan.ranks)} stages on {max(plan.ranks) + 1} ranks, schedule {schedule}"
    for number, (stage, pipeline_rank) in enumerate(zip(plan.split.stages, plan.ranks, strict=True)):
        first = pipeline_rank * ranks_per_stage
        ranks = f"rank {first}" if ranks_per_stage == 1 else f"ranks {first} to {first + ranks_per_stage - 1}"
        with_weights = [modules[module] for module in stage.modules if next(module.parameters(), None) is not None]
        span = f" ({' .. '.join(dict.fromkeys(with_weights[:1] + with_weights[-1:]))})" if with_weights else ""
        count = sum(parameter.numel() for parameter in stage.parameters)
        yield f"stage {number} on {ranks}, from {stage.begins}{span}: {count:,} parameters"
        for (source, target), values in sorted(dataflow.routes.items()):
            if source == number:
                yield f"  to stage {target}: " + ", ".join(
                    f"{display_name(name)} {kind}" for name, kind in values.items()
                )
    for parameter, holders in plan.holders.items():
        if len(holders) > 1:
            stages = [str(n) for n, stage in enumerate(plan.split.stages) if parameter in set(stage.parameters)]
            yield f"{names[parameter][0]} is replicated in stages {', '.join(stages)}"
    for name, number in sorted(dataflow.transmitted):
        yield f"{name} is transmitted to stage {number}"
    if not dataflow.routes:
        yield "what crosses between the stages is known after the first step"
