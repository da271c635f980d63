"""Finds the layers of a transformers model through which one token's result can depend on the others.

No family is known by name. A layer that mixes tokens must remember them in order to generate, so it takes the cache.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from phalanx.model.blocks import find_blocks
from phalanx.model.fusion.attention.transformers_models import names_used_by
from phalanx.model.huggingface import is_hugging_face

_CACHE_ARGUMENTS = frozenset({"cache", "cache_params", "past_key_values", "layer_past", "use_cache", "state"})
_ATTENTION_CALLS = frozenset({"ALL_ATTENTION_FUNCTIONS", "softmax", "scaled_dot_product_attention"})


@dataclass(frozen=True)
class TokenMixers:
    """A model's layers by what keeps documents apart in them."""

    blocks: list[nn.Module]  # of the language model
    attention: list[nn.Module]  # a mask does, unless they also go by the sequence's length or the index in it
    stateful: list[nn.Module]  # no mask does: recurrences, convolutions, and attention that selects or pools its keys
    rotary: list[nn.Module]  # their frequencies follow the highest position in the batch


def find_mixers(model: Any) -> TokenMixers:
    decoder = model.get_decoder()
    is_decoder = isinstance(decoder, nn.Module) and not isinstance(decoder, nn.Linear)  # ModernBERT's is its head
    members = set((decoder if is_decoder else model).modules())
    blocks = [block for block in find_blocks(model) if block in members]
    mixers = list(dict.fromkeys(mixer for block in blocks for mixer in _mixers_in(block)))
    attention = [mixer for mixer in mixers if _is_plain_attention(mixer)]
    stateful = [mixer for mixer in mixers if mixer not in attention]
    rotary = [module for module in model.modules() if module in members and _follows_the_length(module)]
    return TokenMixers(blocks, attention, stateful, rotary)


def may_be_padded(attention: nn.Module) -> bool:
    """False if it keeps its best keys, as Doge's does: among equal scores, `topk` chooses by the length of the row."""
    return "topk" not in names_used_by(attention)


def may_take_boundaries(layer: nn.Module) -> bool:
    """False for Mamba-1, whose convolution kernel takes them, and whose scan drops them without an error."""
    return not any("selective_scan" in name or name == "mamba_scan_forward" for name in names_used_by(layer))


def _mixers_in(block: nn.Module) -> Iterator[nn.Module]:
    for child in block.children():
        is_block = is_hugging_face(child, "GradientCheckpointingLayer") or type(child).__name__.endswith("DecoderLayer")
        if _takes_cache(child) and not is_block:
            yield child
        else:
            yield from _mixers_in(child)


def _is_plain_attention(mixer: nn.Module) -> bool:
    """Whether all that mixes tokens in it is one softmax attention."""
    if any(isinstance(part, nn.Conv1d) for part in mixer.modules()):
        return False
    inner = [part for part in mixer.modules() if part is not mixer and _takes_cache(part)]
    if _ATTENTION_CALLS & names_used_by(mixer):
        return not inner
    return len(inner) == 1 and _is_plain_attention(inner[0])  # a wrapper around the attention, as in GPT-Neo


def _takes_cache(module: nn.Module) -> bool:
    return not _CACHE_ARGUMENTS.isdisjoint(inspect.signature(type(module).forward).parameters)


def _follows_the_length(module: nn.Module) -> bool:
    rope_types = str(vars(module).get("rope_type", ""))  # one name, or a name for each type of layer
    return "longrope" in rope_types or "dynamic" in rope_types
