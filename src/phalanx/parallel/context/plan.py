"""Chooses the blocks whose sequences are cut, and how each layer in them that mixes tokens is run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from phalanx.errors import ConfigError
from phalanx.model.blocks import find_blocks
from phalanx.model.fusion.attention.interception import calls_sdpa, can_intercept
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.packing import find_mixers, may_be_padded
from phalanx.model.patching import has_own_forward
from phalanx.parallel.context.layers import run_whole
from phalanx.parallel.context.places import run_attention_in_place
from phalanx.parallel.context.scans import has_known_scans, run_scans

Runner = Callable[..., Any]  # takes the `Cut`, the layer, its `forward`, and the arguments


@dataclass(frozen=True)
class ContextPlan:
    blocks: Sequence[nn.Module] = ()
    layers: Mapping[nn.Module, Runner] = field(default_factory=dict)


def plan_context(model: nn.Module) -> ContextPlan:
    """Any other layer is taken to work on each token by itself, which `ContextCheck` then has to confirm."""
    base = base_of(model)
    blocks = find_mixers(base).blocks if is_hugging_face(base, "PreTrainedModel") else find_blocks(model)
    if not blocks:
        raise ConfigError(
            f"context.size: {type(base).__name__} has no blocks in a ModuleList or Sequential, whose sequences could "
            "be cut; use activation_checkpointing or tensor.size"
        )
    layers: dict[nn.Module, Runner] = {}
    whole = _without_a_cheaper_way(model)
    inside = {inner for layer in whole for inner in layer.modules() if inner is not layer}
    for layer in (module for block in blocks for module in block.modules() if module not in inside):
        if layer in whole or _chooses_among_layers(layer):
            layers[layer] = run_whole
        elif _scans(layer):
            layers[layer] = run_scans
        elif can_intercept(layer) or (calls_sdpa(layer) and not is_hugging_face(base, "PreTrainedModel")):
            layers[layer] = run_attention_in_place
    return ContextPlan(blocks, layers)


def _without_a_cheaper_way(model: nn.Module) -> set[nn.Module]:
    """Returns the layers of transformers that are known to mix tokens, but not how."""
    found = [find_mixers(module) for module in model.modules() if is_hugging_face(module, "PreTrainedModel")]
    attention = (layer for each in found for layer in each.attention if not _attends_plainly(layer))
    return {*attention, *(layer for each in found for layer in each.stateful if not _scans(layer))}


def _chooses_among_layers(layer: nn.Module) -> bool:
    """Whether it has a module for each expert. Ranks that used different ones would reduce at different times."""
    children = dict(layer.named_children())
    lists = [name for name, child in children.items() if isinstance(child, nn.ModuleList | nn.ModuleDict)]
    has_router = not children.keys().isdisjoint({"gate", "router"})
    has_experts = any(has_router or "expert" in name for name in lists)
    return has_experts and not any(calls_sdpa(part) or can_intercept(part) for part in layer.modules())


def _attends_plainly(layer: nn.Module) -> bool:
    """False also for Doge's, which makes a mask from its values."""
    return may_be_padded(layer) and any(map(can_intercept, layer.modules()))


def _scans(layer: nn.Module) -> bool:
    return has_known_scans(layer) and not has_own_forward(layer)
