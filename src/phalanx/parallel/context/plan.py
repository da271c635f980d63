"""Chooses the blocks whose sequences are cut, and how each layer in them that mixes tokens is run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from phalanx.errors import ConfigError
from phalanx.model.blocks import find_blocks
from phalanx.model.fusion.attention.interception import calls_sdpa, can_intercept
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.packing import find_mixers
from phalanx.parallel.context.attention import run_attention
from phalanx.parallel.context.layers import run_whole

Runner = Callable[..., Any]  # takes the `Cut`, the layer, its `forward`, and the arguments


@dataclass(frozen=True)
class ContextPlan:
    blocks: Sequence[nn.Module] = ()
    layers: Mapping[nn.Module, Runner] = field(default_factory=dict)


def plan_context(model: nn.Module) -> ContextPlan:
    base, blocks, whole = base_of(model), find_blocks(model), []
    is_attention: Callable[[nn.Module], bool] = calls_sdpa
    if is_hugging_face(base, "PreTrainedModel"):
        mixers = find_mixers(base)
        blocks, is_attention = mixers.blocks, can_intercept
        whole = [*mixers.stateful, *(m for m in mixers.attention if not any(map(can_intercept, m.modules())))]
    if not blocks:
        raise ConfigError(
            f"context.size: {type(base).__name__} has no blocks in a ModuleList or Sequential, whose sequences could "
            "be cut; use activation_checkpointing or tensor.size"
        )
    inside = {inner for layer in whole for inner in layer.modules()}
    attention = (m for block in blocks for m in block.modules() if is_attention(m) and m not in inside)
    return ContextPlan(blocks, {**dict.fromkeys(attention, run_attention), **dict.fromkeys(whole, run_whole)})
