"""Wires a blueprint's settings into the mesh, ZeRO, the updater and the objective."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.assembly.blueprint import Blueprint
from phalanx.batch_norm import BatchNorms
from phalanx.checkpoint import share_buffers
from phalanx.comm import all_or_none
from phalanx.comm.together import BUILDING
from phalanx.device import memory_in_use
from phalanx.mesh import Mesh, build_mesh
from phalanx.objective import Objective
from phalanx.optim.updater import Updater
from phalanx.patching import wrap_method
from phalanx.precision import DTYPES, compute_dtypes
from phalanx.record import recorder
from phalanx.rewind import Rewind
from phalanx.storage import Stores
from phalanx.tensor import SplitModel
from phalanx.zero import Custody, Player, ShardedModel, open_offloader


def connect(blueprint: Blueprint, undo: ExitStack) -> Mesh:
    mesh = build_mesh(blueprint.config, blueprint.facts, blueprint.pipeline.ties if blueprint.pipeline else ())
    undo.callback(mesh.close)
    recorder.device_memory = partial(memory_in_use, mesh.device)
    return mesh


def shard(
    blueprint: Blueprint, mesh: Mesh, player: Player, norms: BatchNorms, split: SplitModel, undo: ExitStack
) -> tuple[ShardedModel, Stores]:
    """The buckets, still empty, and where they lie. The model keeps its own parameters until `hand_over`."""
    model, settings = blueprint.model, blueprint.config.zero
    for parameter in () if blueprint.trains else model.parameters():
        undo.callback(Tensor.requires_grad_, parameter, parameter.requires_grad)
        parameter.requires_grad_(False)
    custody = Custody(model, mesh.device, compute_dtypes(model, DTYPES[mesh.precision]), split.splits)
    holders = blueprint.pipeline.holders if blueprint.pipeline else None
    with all_or_none(mesh.host, BUILDING):  # one host's disk may be full
        stores = Stores(mesh.device, settings.offload_optimizer, settings.offload_params, settings.offload_dir)
        undo.callback(stores.close)
        zero = ShardedModel(custody, mesh, player, stores, settings.stage, norms.joined, holders)
        if blueprint.config.activation_offload:
            zero.offloader = open_offloader(mesh, settings.offload_dir, zero.resident_weights, undo)
    return zero, stores


def hand_over(blueprint: Blueprint, mesh: Mesh, player: Player, zero: ShardedModel, undo: ExitStack) -> None:
    """From here the model runs on the filled buckets, and on rank 0's buffers."""
    model = blueprint.model
    zero.start()
    share_buffers(model, mesh)
    if blueprint.config.zero.stage == 3 and not blueprint.pipeline and hasattr(model, "generate"):
        wrap_method(model, "generate", partial(_generate, player, zero), undo)


def open_updater(blueprint: Blueprint, zero: ShardedModel, stores: Stores, undo: ExitStack) -> Updater:
    return undo.enter_context(closing(Updater(blueprint.optimizers, zero.rounds, stores)))


def build_objective(
    blueprint: Blueprint, mesh: Mesh, split: SplitModel, loss_fn: Callable[[Any, Any], Any] | None
) -> Objective:
    dtype, compiles = DTYPES[mesh.precision], blueprint.config.compile
    model, around_trial = blueprint.model, Rewind(blueprint.model, loss_fn, mesh.device).afterwards
    return Objective(
        model, loss_fn, mesh.device, dtype, split.keeping_logits, around_trial=around_trial, compiles=compiles
    )


def _generate(player: Player, zero: ShardedModel, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Ranks stop after different numbers of tokens; those that are done serve the others until all meet."""
    zero.rest()
    with torch.no_grad():
        output = generate(*args, **kwargs)
    zero.rest()
    player.meet("model.generate()")
    return output
