"""What an open engine is made of. The job and the stand-ins for other engines use it; it is not public."""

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
    layers: ModelWrappers
    zero: ShardedModel
    loaders: Loaders
    saver: Saver
    optimizer_step: OptimizerStep
    executor: Executor
    pipeline_runtime: PipelineRuntime | None
    state: ModelState
    persistence: Checkpointer
    new_parameters: NewParameters
    sizes: tuple[int | None, int]  # a micro-batch's rows, and how many to make where that is None
