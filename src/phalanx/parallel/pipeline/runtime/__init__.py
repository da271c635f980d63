"""Runs micro-batches through the ranks of a pipeline, by joining the stages, the programs and ZeRO."""

from phalanx.parallel.pipeline.runtime.driver import PipelineRuntime
from phalanx.parallel.pipeline.runtime.plan import FILL, plan_pipeline
from phalanx.parallel.pipeline.runtime.state import joined, share_stage_buffers
from phalanx.parallel.pipeline.runtime.summary import layout_lines

__all__ = ["FILL", "PipelineRuntime", "joined", "layout_lines", "plan_pipeline", "share_stage_buffers"]
