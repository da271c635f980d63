"""Builds the mesh, ZeRO, the updater and the objective from an `EnginePlan`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint import share_buffers
from phalanx.checkpoint.hf.four_bit_layers import FourBitLayers
from phalanx.distributed import all_or_none
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shared_errors import BUILDING
from phalanx.engine.assembly.model_wrappers import ModelWrappers
from phalanx.engine.assembly.plan import EnginePlan
from phalanx.engine.batch_norm import BatchNorms
from phalanx.engine.initialization import Weights
from phalanx.engine.rewind import Rewind
from phalanx.model import float8
from phalanx.model.objective import Objective
from phalanx.model.patching import Order, wrap_method
from phalanx.model.precision import DTYPES, compute_dtypes
from phalanx.model.quantization import plan_codecs
from phalanx.optim.updater import Updater
from phalanx.parallel.expert import ExpertParallelModel
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.parallel.zero import CollectiveScheduler, ParamRegistry, ShardedModel, open_offloader
from phalanx.parallel.zero.block_weights import lend_weights_to_blocks
from phalanx.record import recorder
from phalanx.runtime.device import memory_in_use
from phalanx.runtime.storage import Stores


def connect(plan: EnginePlan, undo: ExitStack) -> Mesh:
    mesh = Mesh(plan.config, plan.facts, plan.pipeline.ties if plan.pipeline else ())
    undo.callback(mesh.close)
    recorder.device_memory = partial(memory_in_use, mesh.device)
    return mesh


def shard(
    plan: EnginePlan,
    mesh: Mesh,
    collectives: CollectiveScheduler,
    norms: BatchNorms,
    split: TensorParallelModel,
    experts: ExpertParallelModel,
    undo: ExitStack,
    *,
    files: Weights | None = None,
    four_bit: FourBitLayers | None = None,
) -> tuple[ShardedModel, Stores]:
    """Allocates the empty buckets and their stores. The model keeps its own parameters until `activate_shards`."""
    model, settings = plan.model, plan.config.zero
    for parameter in () if plan.trains else model.parameters():
        undo.callback(Tensor.requires_grad_, parameter, parameter.requires_grad)
        parameter.requires_grad_(False)
    quantized = {**(files.codecs if files else {}), **(four_bit.codecs if four_bit else {})}
    codecs = plan_codecs(model, plan.config.quantize, quantized)
    dtypes, splits = compute_dtypes(model, DTYPES[mesh.precision]), split.splits | experts.splits
    registry = ParamRegistry(model, mesh.device, dtypes, splits, codecs, plan.expert.modules)
    holders = plan.pipeline.holders if plan.pipeline else None
    with all_or_none(mesh.host, BUILDING):  # one node's disk may be full
        tiers = settings.offload_optimizer, settings.offload_params, settings.offload_dir
        stores = Stores(mesh.device, *tiers, moments=plan.config.optimizer_state)
        undo.callback(stores.close)
        offloads = plan.config.activation_offload or {*tiers[:2]} != {"none"}  # so memory is known to be short
        reshard = True if settings.reshard == "auto" and offloads else settings.reshard
        zero = ShardedModel(registry, mesh, collectives, stores, settings.stage, norms.joined, holders, reshard=reshard)
        zero.quantized.lent = four_bit.packed if four_bit else {}
        if plan.config.activation_offload:
            zero.offloader = open_offloader(mesh, settings.offload_dir, zero.resident_weights, undo)
    experts.use(zero, undo)
    return zero, stores


def activate_shards(plan: EnginePlan, mesh: Mesh, zero: ShardedModel, undo: ExitStack) -> None:
    """Points the model at the filled buckets, and gives it rank 0's buffers."""
    model = plan.model
    zero.start()
    share_buffers(model, mesh)
    if plan.config.zero.overlap_param_gather is True and zero.stage in (1, 2) and not plan.pipeline:
        zero.arriving.overlap(model, undo)
    config = plan.config
    if zero.stage == 3 and config.fuse_layers and not (plan.pipeline or config.compile or config.tensor.size > 1):
        lend_weights_to_blocks(model, zero.current_gatherer, undo)
    if plan.config.shares_forward and not plan.pipeline and hasattr(model, "generate"):
        wrap_method(model, "generate", partial(_generate, mesh, zero), undo, Order.ENTRY)


def open_updater(plan: EnginePlan, zero: ShardedModel, stores: Stores, undo: ExitStack) -> Updater:
    return undo.enter_context(closing(Updater(plan.optimizers, zero.trainable_shards, stores, zero)))


def build_objective(
    plan: EnginePlan, mesh: Mesh, wrappers: ModelWrappers, loss_fn: Callable[[Any, Any], Any] | None
) -> Objective:
    dtype, compiles = DTYPES[mesh.precision], plan.config.compile
    model, around_trial = plan.model, Rewind(plan.model, loss_fn, mesh.device).afterwards
    is_split = mesh.working > 1 or plan.config.micro_batch_size is not None
    if plan.trains and is_split and float8.scales_by_batch(model):
        mesh.warn(float8.SPLIT_BATCH)
    return Objective(
        model,
        loss_fn,
        mesh.device,
        dtype,
        wrappers.tensor.keeping_logits,
        around_trial=around_trial,
        blocks=wrappers.quiet_blocks,
        compiles=compiles,
        checks_coupling=plan.config.sync_batch_norm and not plan.config.per_rank_buffers,
        has_one_data_rank=mesh.data_size == 1,
    )


def _generate(mesh: Mesh, zero: ShardedModel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `generate`. Ranks stop after different numbers of tokens, so those that are done serve the others."""
    zero.release_gathered()
    with torch.no_grad():
        output = generate(*args, **kwargs)
    zero.release_gathered()
    mesh.sync.synchronize("model.generate()")
    return output
