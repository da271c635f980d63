"""What the engine wraps around a model's layers. Each wrapper goes outside the earlier ones, so the order matters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from phalanx.distributed.mesh import Mesh
from phalanx.engine.assembly.plan import EnginePlan
from phalanx.engine.batch_norm import BatchNorms
from phalanx.model.blocks import find_blocks
from phalanx.model.compilation import Compiler
from phalanx.model.fusion import Fusion, fuse_layers
from phalanx.model.mixed_types import MixedTypes
from phalanx.model.objective import Objective
from phalanx.model.patching import keep_wrapped
from phalanx.model.precision import DTYPES, cast_layer_inputs
from phalanx.model.recompute import recompute_blocks, refuse_implicit_caches, train_without_caches
from phalanx.parallel.pipeline.runtime import PipelineRuntime
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.parallel.zero import CollectiveScheduler, ShardedModel


class ModelWrappers:
    def __init__(
        self, plan: EnginePlan, mesh: Mesh, norms: BatchNorms, split: TensorParallelModel, undo: ExitStack
    ) -> None:
        """A pipeline's outer wrappers need the sharded model, so they wait for `stage`."""
        model, config = plan.model, plan.config
        self._plan, self._mesh, self.split = plan, mesh, split
        dtype = DTYPES[mesh.precision]
        self.mixed_types = MixedTypes(dtype, cast_layer_inputs(model, dtype, undo))
        norms.attach(undo)
        self.fusion: Fusion | None = None
        if config.fuse_layers:
            linear = mesh.precision == "bf16" and not plan.pipeline  # which splits their backward itself
            self.fusion = fuse_layers(model, undo, on_gpu=mesh.device.type == "cuda", linear_layers=linear)
        self._compiled = [*(find_blocks(model) or [model]), *split.plan.between_layers] if config.compile else []
        self._compiler = Compiler(self._compiled, undo)
        self._compiler.needs_casts = self.mixed_types.is_needed_in
        if self.fusion:
            self.fusion.attention.attach_to(self._compiled, undo)
        if not plan.pipeline:
            self._add_collectives(undo)
            if plan.recomputed:
                recompute_blocks(model, undo)
            if plan.recomputed or self._compiled:
                train_without_caches(model, undo)
                refuse_implicit_caches(model, undo)
            keep_wrapped(model, undo)

    def stage(
        self, collectives: CollectiveScheduler, zero: ShardedModel, objective: Objective, undo: ExitStack
    ) -> PipelineRuntime | None:
        """Adds a pipeline's wrappers: the split backward, the collectives, then the replay."""
        if not (plan := self._plan.pipeline):
            return None
        recomputed, between = self._plan.recomputed, partial(self._add_collectives, undo)
        pipeline_runtime = PipelineRuntime(
            plan, self._mesh, collectives, zero, objective, recomputed, self._compiled, undo, between
        )
        self._compiler.needs_calls = pipeline_runtime.needs_calls
        refuse_implicit_caches(self._plan.model, undo)
        keep_wrapped(self._plan.model, undo)
        return pipeline_runtime

    @contextmanager
    def as_plain_code(self) -> Iterator[None]:
        """The layers run as they were written, for a caller that gives them whole weights."""
        with self.split.suspended(), self._compiler.suspended():
            yield

    def validating(self) -> AbstractContextManager[None]:
        return self.fusion.validating() if self.fusion else nullcontext()

    def _add_collectives(self, undo: ExitStack) -> None:
        self.split.attach(self._plan.model, undo)
        self._compiler.freeze_wrappers()
