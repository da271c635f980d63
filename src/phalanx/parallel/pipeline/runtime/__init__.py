"""Runs micro-batches through the ranks of a pipeline, by joining the stages, the programs and ZeRO."""

from phalanx.parallel.pipeline.runtime.driver import PipelineRuntime
from phalanx.parallel.pipeline.runtime.plan import MICRO_BATCHES_PER_RANK, plan_pipeline
from phalanx.parallel.pipeline.runtime.state import merge_across_stages, share_stage_buffers
from phalanx.parallel.pipeline.runtime.summary import layout_lines

__all__ = [
    "MICRO_BATCHES_PER_RANK",
    "PipelineRuntime",
    "layout_lines",
    "merge_across_stages",
    "plan_pipeline",
    "share_stage_buffers",
]
