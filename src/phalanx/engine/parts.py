"""What an open engine is made of. Code outside this package goes through `EngineInternals`."""

from dataclasses import dataclass

from phalanx.checkpoint import Saver
from phalanx.data.loader import Loaders
from phalanx.distributed.mesh import Mesh
from phalanx.engine.assembly import ModelWrappers, NewParameters
from phalanx.engine.checkpointing import Checkpointer
from phalanx.engine.executor import Executor
from phalanx.engine.model_state import ModelState
from phalanx.engine.optimizer_step import OptimizerStep
from phalanx.parallel.pipeline.runtime import PipelineRuntime
from phalanx.parallel.zero import ShardedModel


@dataclass(frozen=True)
class Parts:
    mesh: Mesh
    wrappers: ModelWrappers
    zero: ShardedModel
    loaders: Loaders
    saver: Saver
    optimizer_step: OptimizerStep
    executor: Executor
    pipeline_runtime: PipelineRuntime | None
    state: ModelState
    checkpointer: Checkpointer
    new_parameters: NewParameters
    micro_batch_sizes: tuple[int | None, int]  # the samples in each, and how many to make where that is None
