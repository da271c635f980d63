"""What the engine wraps around a model's layers. Each wrapper goes outside the earlier ones, so the order matters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from phalanx.assembly.blueprint import Blueprint
from phalanx.batch_norm import BatchNorms
from phalanx.blocks import find_blocks
from phalanx.compiling import Compiler
from phalanx.conveyor import Conveyor
from phalanx.fusion import Fusion, fuse_layers
from phalanx.mesh import Mesh
from phalanx.mixed_types import MixedTypes
from phalanx.objective import Objective
from phalanx.patching import keep_wrapped
from phalanx.precision import DTYPES, cast_layer_inputs
from phalanx.recompute import recompute_blocks, refuse_implicit_caches, train_without_caches
from phalanx.tensor import SplitModel
from phalanx.zero import Player, ShardedModel


class Layers:
    def __init__(self, blueprint: Blueprint, mesh: Mesh, norms: BatchNorms, split: SplitModel, undo: ExitStack) -> None:
        """A pipeline's outer wrappers need the sharded model, so they wait for `stage`."""
        model, config = blueprint.model, blueprint.config
        self._blueprint, self._mesh, self.split = blueprint, mesh, split
        dtype = DTYPES[mesh.precision]
        self.mixed_types = MixedTypes(dtype, cast_layer_inputs(model, dtype, undo))
        norms.attach(undo)
        self.fusion: Fusion | None = None
        if config.fuse_layers:
            linear = mesh.precision == "bf16" and not blueprint.pipeline  # which splits their backward itself
            self.fusion = fuse_layers(model, undo, on_card=mesh.device.type == "cuda", linear_layers=linear)
        self._compiled = [*(find_blocks(model) or [model]), *split.plan.between_layers] if config.compile else []
        self._compiler = Compiler(self._compiled, undo)
        self._compiler.needs_casts = self.mixed_types.is_needed_in
        if self.fusion:
            self.fusion.attention.attach_to(self._compiled, undo)
        if not blueprint.pipeline:
            self._add_collectives(undo)
            if blueprint.recomputed:
                recompute_blocks(model, undo)
            if blueprint.recomputed or self._compiled:
                train_without_caches(model, undo)
                refuse_implicit_caches(model, undo)
            keep_wrapped(model, undo)

    def stage(self, player: Player, zero: ShardedModel, objective: Objective, undo: ExitStack) -> Conveyor | None:
        """Adds a pipeline's wrappers: the split backward, the collectives, then the replay."""
        if not (plan := self._blueprint.pipeline):
            return None
        recomputed, between = self._blueprint.recomputed, partial(self._add_collectives, undo)
        conveyor = Conveyor(plan, self._mesh, player, zero, objective, recomputed, self._compiled, undo, between)
        self._compiler.needs_calls = conveyor.needs_calls
        refuse_implicit_caches(self._blueprint.model, undo)
        keep_wrapped(self._blueprint.model, undo)
        return conveyor

    @contextmanager
    def as_plain_code(self) -> Iterator[None]:
        """The layers run as they were written, for a caller that gives them whole weights."""
        with self.split.suspended(), self._compiler.suspended():
            yield

    def validating(self) -> AbstractContextManager[None]:
        return self.fusion.validating() if self.fusion else nullcontext()

    def _add_collectives(self, undo: ExitStack) -> None:
        self.split.attach(self._blueprint.model, undo)
        self._compiler.freeze_wrappers()
