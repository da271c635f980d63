"""Attention over sequences that are cut. The layer's own code runs on this rank's tokens, up to its attention call.

Where the ranks can share the heads evenly, an all-to-all gives each rank all tokens of its heads (Jacobs et al.,
"DeepSpeed Ulysses", 2023). That suits any mask, and every rank has the same work. Otherwise see `ring.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.errors import UsageError
from phalanx.model.fusion.attention import DocumentMask
from phalanx.model.fusion.attention.interception import AttentionCall, intercepting
from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.fusion.attention.operator import can_fuse, masked_attention
from phalanx.parallel.context.cut import Cut
from phalanx.parallel.context.layers import run_whole, warn_of_whole_sequences
from phalanx.parallel.context.ring import find_stripes, ring_attention

_OTHER_SEQUENCES = ("key_value_states", "encoder_hidden_states", "cross_attention_states")
_REFUSAL = "context.size: {} in {} {}, so its sequences cannot be cut; use tensor.size or activation_checkpointing"


def run_attention(cut: Cut, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer in which only one call mixes tokens: of transformers' attention interface, or of torch's SDPA."""
    makes_bias = "position_bias" in kwargs  # as T5's does, for as many tokens as it gets
    if makes_bias or any(kwargs.get(name) is not None for name in _OTHER_SEQUENCES):
        return run_whole(cut, layer, forward, *args, **kwargs)
    calls: list[AttentionCall] = []

    def attend(call: AttentionCall, *tensors: Tensor) -> tuple[Tensor, Tensor | None]:
        calls.append(call)
        return _attend(cut, call, *tensors)

    with intercepting(layer, attend):
        output = forward(*args, **kwargs)
    if not calls:
        raise UsageError(_REFUSAL.format(type(layer).__name__, cut.label, "does not call its attention function"))
    return output


def _attend(cut: Cut, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, own tokens, width]. Returns [batch, own tokens, heads, width], and perhaps the weights."""
    own, mask = cut.lengths[cut.group.rank], call.mask
    is_own = all(each.dim() == 4 and (len(each), each.shape[2]) == (cut.batch, own) for each in (query, key, value))
    is_whole = not isinstance(mask, Tensor) or mask.shape[-1] == cut.length
    if not (is_own and is_whole):
        cause = "adds to, regroups or masks the tokens that it attends to in its own way"
        raise UsageError(_REFUSAL.format(type(call.layer).__name__, cut.label, cause))
    if call.formula:
        if mask is None and call.is_causal:
            mask = DocumentMask.of(range(0, cut.batch * cut.length + 1, cut.length), cut.length, query.device)
        return attention(query, key, value, mask, call.formula, cut), None
    options = {name: cut.whole_argument(option) for name, option in call.options.items()}
    if call.is_flash and query.shape[1] % cut.group.size == 0 and options.get("s_aux") is None:
        out, _ = call.run(*_to_heads(cut, query, key, value), options)
        return cut.to_tokens(out, 1, 2), None
    warn_of_whole_sequences(cut, call.layer)
    out, weights = call.run(cut.gather(query, 2), cut.gather(key, 2), cut.gather(value, 2), options)
    return cut.own(out), weights


@wrap_torch_function(lambda query, key, value, *_: (query, key, value))  # one torch call, which a pipeline can replay
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, formula: Formula, cut: Cut) -> Tensor:
    """`mask` is that of the whole sequences. Without one, every token sees all."""
    size, rank, heads = cut.group.size, cut.group.rank, query.shape[1]
    teams = math.gcd(heads, size)
    own_heads = slice(rank * teams // size * (heads // teams), (rank * teams // size + 1) * (heads // teams))
    of_own_heads = formula if formula.sinks is None else formula._replace(sinks=formula.sinks[own_heads])
    if teams == size:
        if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
            mask = mask[..., own_heads, :, :]
        out = masked_attention(*_to_heads(cut, query, key, value), mask, of_own_heads)
        return cut.to_tokens(out, 2, 1).transpose(1, 2)
    if isinstance(mask, DocumentMask) and mask.is_intact and can_fuse(query, key, value):
        stripes = find_stripes(cut, size // teams, tuple(mask.bounds.tolist()), query.device)
        width = value.shape[-1]
        value = functional.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value
        qkv = stripes.deal(cut, torch.cat([_by_team(each, teams) for each in (query, key, value)], 3))
        out = ring_attention(cut, stripes, qkv, heads // teams, mask.window, of_own_heads)
        return stripes.collect(cut, out[..., :width]).flatten(2, 3)
    # The mask has an entry for every pair of tokens already, or hides nothing. So all keys may as well be here.
    if mask is not None and mask.shape[-2] > 1:
        mask = cut.own(mask, -2)
    return masked_attention(query, cut.gather(key, 2), cut.gather(value, 2), mask, formula).transpose(1, 2)


def _by_team(x: Tensor, teams: int) -> Tensor:
    """Returns [batch, tokens, team, heads, width]. A key-value head is repeated for each team that needs it."""
    if (repeats := math.lcm(x.shape[1], teams) // x.shape[1]) > 1:
        x = x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)
    return x.transpose(1, 2).unflatten(2, (teams, -1))


def _to_heads(cut: Cut, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Applies `Cut.to_heads` to queries, keys and values in one all-to-all."""
    parts = [_by_team(each, cut.group.size) for each in tensors]
    joined = torch.cat([part.flatten(3).permute(2, 1, 0, 3) for part in parts], 3)  # in the order in which it is sent
    whole = cut.to_heads(joined.permute(2, 1, 0, 3), 1, 2)[:, :, 0]
    pieces = whole.split([part.shape[3] * part.shape[4] for part in parts], 2)
    query, key, value = (x.unflatten(2, part.shape[3:]).transpose(1, 2) for x, part in zip(pieces, parts, strict=True))
    return query, key, value
