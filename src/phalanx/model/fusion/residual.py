"""Runs a pre-norm block of transformers' with its residual adds inside its two norms' kernels.

That covers the add between attention and the MLP, and both adds of the backward pass. The add that ends a block stays,
since the next block may be recomputed, or be on another rank.
"""

import dis
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from phalanx.model.fusion.dispatch import trial_values
from phalanx.model.fusion.rowwise import residual_rms_norm
from phalanx.model.observers import is_unobserved
from phalanx.model.patching import Order, is_wrapped_outside

NORMS = ("input_layernorm", "post_attention_layernorm")
# The modules of the decorators that may be skipped. One renames arguments, and the other is gradient checkpointing.
_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers")


@dataclass(frozen=True)
class PreNormBlock:
    """What a block's `forward` does with its arguments, other than the hidden states."""

    named: frozenset[str]
    dropped: frozenset[str]  # it passes all others to attention

    def run(self, block: Any, norm_forward: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`norm_forward` is the function that was found to be an RMSNorm."""
        first, second = block.input_layernorm, block.post_attention_layernorm
        fits = len(args) == 1 and type(args[0]) is Tensor and kwargs.keys() >= self.named
        fits = fits and not getattr(block, "gradient_checkpointing", False)
        if not (fits and _may_skip(first, norm_forward, args[0]) and _may_skip(second, norm_forward, args[0])):
            return forward(*args, **kwargs)
        for name in self.dropped:
            del kwargs[name]
        normed, residual = residual_rms_norm(args[0], None, first.weight, first.variance_epsilon)
        attended, _ = block.self_attn(hidden_states=normed, **kwargs)
        if attended.dtype != residual.dtype:
            residual = residual + attended
            return residual + block.mlp(second(residual))
        normed, residual = residual_rms_norm(residual, attended, second.weight, second.variance_epsilon)
        del attended
        return residual + block.mlp(normed)


def _may_skip(norm: Any, norm_forward: Any, hidden: Tensor) -> bool:
    if type(norm).forward is not norm_forward or is_wrapped_outside(norm, Order.KERNEL) or not is_unobserved(norm):
        return False
    is_served = hidden.dtype is not torch.float64 and norm.weight.dtype is hidden.dtype
    return is_served and not isinstance(norm.variance_epsilon, Tensor)


@cache
def as_pre_norm_block(forward: Callable[..., Any]) -> PreNormBlock | None:
    """Returns None unless `forward` has no branch, and computes the plain formula from nothing but a block's parts."""
    while getattr(forward, "__globals__", {}).get("__name__") in _DECORATORS and hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    if not (inspect.isfunction(forward) and str(forward.__module__).startswith("transformers.models.")):
        return None
    code = forward.__code__
    if set(code.co_names) != {*NORMS, "self_attn", "mlp"}:
        return None
    if any("JUMP" in step.opname for step in dis.get_instructions(code)):
        return None
    named = code.co_varnames[2 : code.co_argcount + code.co_kwonlyargcount]
    given, passed = {name: object() for name in (*named, "any_other")}, {}

    def attention(hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        passed.update(kwargs)
        return hidden_states.cos(), None

    parts = SimpleNamespace(
        input_layernorm=torch.sin, self_attn=attention, post_attention_layernorm=torch.tanh, mlp=torch.exp
    )
    hidden = trial_values(2, 3, 8)
    middle = hidden + hidden.sin().cos()
    with suppress(Exception):  # it calls its parts in another way
        is_formula = torch.equal(forward(parts, hidden.clone(), **given), middle + middle.tanh().exp())
        if is_formula and "any_other" in passed and passed.items() <= given.items():
            return PreNormBlock(frozenset(named), frozenset(given.keys() - passed.keys()))
    return None
