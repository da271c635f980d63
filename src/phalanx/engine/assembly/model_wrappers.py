"""Wraps a model's layers for the layout. `patching.Order` decides how the wrappers nest."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from phalanx.distributed.mesh import Mesh
from phalanx.engine.assembly.plan import EnginePlan
from phalanx.engine.batch_norm import BatchNorms
from phalanx.model.block_modes import BlockWrappers
from phalanx.model.blocks import find_blocks
from phalanx.model.compilation import Compiler
from phalanx.model.fusion import Fusion, fuse_layers
from phalanx.model.kv_cache import refuse_implicit_caches, train_without_caches
from phalanx.model.losses.quiet_blocks import QuietBlocks
from phalanx.model.mixed_types import MixedTypes
from phalanx.model.objective import Objective
from phalanx.model.patching import Order, keep_wrapped
from phalanx.model.precision import DTYPES, cast_layer_inputs
from phalanx.model.recompute import recompute_blocks
from phalanx.model.tiles import tile_size
from phalanx.parallel.context import ContextParallelModel
from phalanx.parallel.expert import ExpertParallelModel
from phalanx.parallel.lazy_head import LazyHead
from phalanx.parallel.pipeline.runtime import PipelineRuntime
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.parallel.tiled_mlps import tile_mlps
from phalanx.parallel.zero import ShardedModel


class ModelWrappers:
    def __init__(
        self,
        plan: EnginePlan,
        mesh: Mesh,
        norms: BatchNorms,
        tensor: TensorParallelModel,
        experts: ExpertParallelModel,
        undo: ExitStack,
    ) -> None:
        """Adds all wrappers but a pipeline's, which need the sharded model, and wait for `open_pipeline`."""
        model, config, dtype = plan.model, plan.config, DTYPES[mesh.precision]
        self._plan, self._mesh, self.tensor, self.experts = plan, mesh, tensor, experts
        on_gpu = mesh.device.type == "cuda"
        blocks = BlockWrappers(model, undo)
        self.quiet_blocks = QuietBlocks(blocks, mesh.device)
        self.mixed_types = MixedTypes(dtype, cast_layer_inputs(model, dtype, undo), blocks)
        norms.attach(undo)
        self.fusion: Fusion | None = None
        if config.fuse_layers:
            linear = mesh.precision == "bf16"
            self.fusion = fuse_layers(model, undo, on_gpu=on_gpu, linear_layers=linear, sinks=not plan.pipeline)
        # A pipeline's stages follow each tensor, so they need real ones.
        self.head = LazyHead(model, undo, enabled=config.fuse_layers and not plan.pipeline, split=tensor.splits)
        self._compiled = [*(find_blocks(model) or [model]), *tensor.plan.between_layers] if config.compile else []
        self._compiler = Compiler(self._compiled, undo)
        self._compiler.needs_casts = self.mixed_types.is_needed_in
        if self.fusion:
            self.fusion.attention.attach_to(self._compiled, undo, Order.AROUND_COMPILE)
        self.context = ContextParallelModel(plan.context, mesh.context, mesh.device)
        self.context.attach(model, undo, plan.pipeline.split.stages[-1].modules if plan.pipeline else [model])
        tensor.attach(model, undo)
        tile_mlps(
            plan.tiled,
            config,
            tensor,
            undo,
            on_gpu=on_gpu,
            warn=mesh.warn,
            current_cut=lambda: self.context.current,
        )
        experts.attach(undo, tile=tile_size(config, on_gpu=on_gpu, experts=True))
        self._compiler.hidden = {parameter for layer in plan.expert.layers for parameter in layer.parameters}
        if plan.pipeline or plan.recomputed or self._compiled or plan.context.blocks:
            refuse_implicit_caches(model, undo)
        if not plan.pipeline:
            if plan.recomputed:
                recompute_blocks(model, undo, config.activation_checkpointing)
            if plan.recomputed or self._compiled:
                train_without_caches(model, undo)
            keep_wrapped(model, undo)

    def open_pipeline(self, zero: ShardedModel, objective: Objective, undo: ExitStack) -> PipelineRuntime | None:
        plan = self._plan
        if not plan.pipeline:
            return None
        pipeline = PipelineRuntime(
            plan.pipeline,
            self._mesh,
            zero,
            objective,
            undo,
            recomputers=plan.recomputed,
            compiled=self._compiled,
            experts=self.experts,
            fuses=self.fusion is not None,
        )
        self._compiler.needs_calls = pipeline.needs_calls
        keep_wrapped(plan.model, undo)
        return pipeline

    @contextmanager
    def as_plain_code(self) -> Iterator[None]:
        """Runs the layers as they were written, for a caller that gives them whole weights."""
        with self.with_whole_weights(), self.context.suspended():
            yield

    @contextmanager
    def with_whole_weights(self) -> Iterator[None]:
        """Like `as_plain_code`, but sequences are still cut."""
        with self.tensor.suspended(), self.experts.suspended(), self._compiler.suspended():
            yield

    def validating(self) -> AbstractContextManager[None]:
        return self.fusion.validating() if self.fusion else nullcontext()
