"""Finds the attention layers of a transformers model that our kernels can serve, and what each of them computes."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from phalanx.model.fusion.attention.operator import plain_attention
from phalanx.model.fusion.dispatch import trial_values
from phalanx.model.huggingface import is_hugging_face

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_KNOWN_OPTIONS = {"dropout", "scaling", "is_causal", "kwargs"}


@dataclass(frozen=True)
class OriginalAttention:
    """The function that a layer calls without us."""

    function: Callable[..., Any]
    is_known: bool  # whether it is plain attention, perhaps with the following
    has_soft_cap: bool = False  # from the keyword `softcap`
    has_sinks: bool = False  # from the layer's `sinks`
    other_options: tuple[str, ...] = ()  # keywords that it may read, and our kernels do not


def find_layers(model: nn.Module) -> dict[Any, OriginalAttention]:
    """Finds the layers to serve. Those that share a config share an implementation, so it is all of them or none."""
    found: dict[Any, OriginalAttention] = {}
    modules: list[Any] = list(model.modules())
    layers = [module for module in modules if calls_the_interface(module.__class__) and hasattr(module, "config")]
    owners = [module for module in modules if is_hugging_face(module, "PreTrainedModel")]
    for config in {id(owner.config): owner.config for owner in owners}.values():
        name, sharing = config._attn_implementation, [layer for layer in layers if layer.config is config]
        if name not in ("sdpa", "eager") or not any(getattr(layer, "is_causal", False) for layer in sharing):
            continue
        # Given another name, such code may hand its work to a kernel that it expects there.
        parts: set[Any] = {type(part) for layer in sharing for part in layer.modules()}
        if any("forward" in vars(layer) for layer in sharing) or any(asks_for(name, part) for part in parts):
            continue
        own = {layer: original_attention(type(layer), name) for layer in sharing}
        if None not in own.values() and any(each and each.is_known for each in own.values()):
            found |= own
    return found


def names_used_by(module: nn.Module) -> frozenset[str]:
    """Returns the globals and attributes that the code of a module's class names."""
    return frozenset(name for method in _methods(type(module)) for name in method.__code__.co_names)


def original_attention(layer: type, name: str) -> OriginalAttention | None:
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if name == "sdpa":
        if (function := AttentionInterface()[name]) is not sdpa_attention_forward:
            return None
        others = tuple(_other_options(function))
        if "softcap" in function.__code__.co_consts:  # it refuses a cap, where earlier releases ignore one
            others += ("softcap",)
        return OriginalAttention(function, is_known=True, other_options=others)
    defaults = {
        method.__globals__[name]
        for method in _methods(layer)
        for name in method.__code__.co_names
        if name.endswith("eager_attention_forward") and name in method.__globals__
    }
    return _compare_with_formula(defaults.pop()) if len(defaults) == 1 else None


class _TrialLayer(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(name)  # unlike an AttributeError, `getattr` with a default does not swallow it


@cache
def _compare_with_formula(eager: Callable[..., Any]) -> OriginalAttention:
    """Compares a model's eager attention with the formula, with and without a soft cap and sinks."""
    query, key, value = trial_values(8, 5, 8).sin().view(1, 8, 5, 8).split([4, 2, 2], 1)
    mask, sinks = torch.full((1, 1, 5, 5), -1e30, device="cpu").triu(1), trial_values(4).sin() + 1
    layer = _TrialLayer(num_key_value_groups=2, training=False, sinks=sinks)
    if not any("kwargs" in str(instruction.argval) for instruction in dis.get_instructions(eager)):
        for keys in ((key, value), (key.repeat_interleave(2, 1), value.repeat_interleave(2, 1))):
            with suppress(Exception):  # it needs more than it was given, or has no grouped heads
                out = eager(layer, query, *keys, mask, scaling=0.7, dropout=0.0, softcap=0.5)[0].transpose(1, 2)
                for cap, scores in product((None, 0.5), (None, sinks)):
                    if torch.allclose(out, plain_attention(query, key, value, mask, 0.7, cap, scores), atol=1e-6):
                        others = tuple(name for name in _other_options(eager) if name != "softcap" or cap is None)
                        return OriginalAttention(eager, True, cap is not None, scores is not None, others)
    return OriginalAttention(eager, is_known=False)


def _other_options(function: Callable[..., Any]) -> Iterator[str]:
    return (name for name in list(inspect.signature(function).parameters)[5:] if name not in _KNOWN_OPTIONS)


def _methods(kind: type) -> list[Any]:
    """Lists the functions of a module's class that may run in a forward pass."""
    own = (cls for cls in kind.__mro__ if not cls.__module__.startswith(("torch.", "builtins")))
    members = (member for cls in own for name, member in vars(cls).items() if name != "__init__")
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [function for function in functions if inspect.isfunction(function)]


@cache
def calls_the_interface(kind: type) -> bool:
    is_model = any(cls.__name__ == "PreTrainedModel" for cls in kind.__mro__)  # which only validates its name there
    return not is_model and any(_INTERFACE in method.__code__.co_names for method in _methods(kind))


@cache
def asks_for(implementation: str, kind: type) -> bool:
    codes: list[CodeType] = [method.__code__ for method in _methods(kind)]
    return any(
        "_attn_implementation" in code.co_names and repr(implementation) in repr(code.co_consts) for code in codes
    )
