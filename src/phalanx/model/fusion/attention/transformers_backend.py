"""Gives transformers' models our attention, through the interfaces that transformers has for that.

For the length of a call, the model's config names an implementation that we have registered. Its mask function returns
a `DocumentMask`, and its attention function hands that to our kernels. Both leave all else to the model's own code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.fusion.attention.documents import DocumentMask
from phalanx.model.fusion.attention.host_mirror import mirrored, unmirrored
from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.fusion.attention.operator import attention, causal_attention
from phalanx.model.fusion.attention.transformers_masks import MaskPattern, read_pattern
from phalanx.model.fusion.attention.transformers_models import OriginalAttention, find_layers
from phalanx.model.huggingface import is_hugging_face, passes_cache
from phalanx.model.patching import Order, untraced, wrap_method

PREFIX = "phalanx_"
SETTING = "_attn_implementation_internal"  # the public property would also set it in a config's sub-configs
_ORIGINALS: dict[str, dict[type, OriginalAttention]] = {
    "sdpa": {},
    "eager": {},
}  # by implementation, and the layer's class


class AttentionBackend:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.layers = find_layers(model)
        for layer, own in self.layers.items():
            name = layer.config._attn_implementation
            _register(name)
            _ORIGINALS[name][type(layer)] = own

    def attach(self, is_wanted: Callable[[nn.Module], bool], undo: ExitStack) -> None:
        """Wraps the models, whose calls get a `DocumentMask` if `is_wanted`. A layer that gets one always uses it."""
        models = (module for module in self._model.modules() if is_hugging_face(module, "PreTrainedModel"))
        for model, configs in self._configs(models):
            wrap_method(
                model, "forward", partial(_call_model, model, configs, is_wanted), undo, Order.KERNEL, role="optional"
            )
        self.attach_to(self.layers, undo, Order.KERNEL)

    def attach_to(self, modules: Iterable[nn.Module], undo: ExitStack, order: Order) -> None:
        """Wraps modules that may be recomputed in backward, which is outside the model's call."""
        for module, configs in self._configs(modules):
            wrap_method(
                module, "forward", partial(_call_submodule, configs), undo, order, role="optional", in_graph=untraced
            )

    def _configs(self, modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, list[tuple[Any, str]]]]:
        """Yields each module that holds a served layer, with those layers' configs and their implementations."""
        for module in modules:
            layers: list[Any] = [part for part in module.modules() if part in self.layers]
            if configs := {id(layer.config): layer.config for layer in layers}:
                yield module, [(config, config._attn_implementation) for config in configs.values()]


def _call_model(
    model: nn.Module, configs: Any, is_wanted: Callable[..., bool], forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not is_wanted(model) or passes_cache(args, kwargs):
        return forward(*args, **kwargs)
    if kwargs.get("output_attentions") or any(config.output_attentions for config, _ in configs):
        return forward(*args, **kwargs)
    if "position_ids" in kwargs:
        kwargs["position_ids"] = mirrored(kwargs["position_ids"])
    with _selected(configs):
        return forward(*args, **kwargs)


def _call_submodule(configs: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    has_documents = any(isinstance(each, DocumentMask) for each in (*args, *kwargs.values()))
    with _selected(configs if has_documents else []):
        return forward(*map(_traceable, args), **{name: _traceable(each) for name, each in kwargs.items()})


def _traceable(argument: Any) -> Any:
    """Makes an argument plain, since the compiler can follow neither a mirror nor an earlier write to a mask."""
    return argument.dense() if isinstance(argument, DocumentMask) and not argument.is_intact else unmirrored(argument)


@contextmanager
def _selected(configs: list[tuple[Any, str]]) -> Iterator[None]:
    """Selects our implementation in the configs, unless an outer call has, or the script has selected another."""
    changed = [(vars(config), own) for config, own in configs if vars(config).get(SETTING) == own]
    for settings, own in changed:
        settings[SETTING] = PREFIX + own
    try:
        yield
    finally:
        for settings, own in changed:
            settings[SETTING] = own


@cache
def _register(name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(PREFIX + name, partial(_attend, name))
    AttentionMaskInterface.register(PREFIX + name, partial(_make_mask, name, AttentionMaskInterface()))


def _make_mask(name: str, own_masks: Any, /, **request: Any) -> Tensor | None:
    batch, length = request["batch_size"], request["q_length"]
    offsets = request.get("q_offset", 0), request.get("kv_offset", 0)
    is_uncached = (
        batch and length and request["kv_length"] == length and all(type(at) is int and not at for at in offsets)
    )
    pattern = read_pattern(request["mask_function"]) if is_uncached else None
    if pattern is None or request.get("attention_mask") is not None:
        mask = own_masks[name](**request)
        if mask is not None or pattern is None:
            return mask
        pattern = MaskPattern(is_causal=True)  # the padding mask hides nothing
    dtype = torch.bool if name == "sdpa" else request["dtype"]
    return DocumentMask.of(pattern.bounds(batch, length), length, request["device"], window=pattern.window, dtype=dtype)


def _attend(
    name: str, layer: Any, query: Tensor, key: Tensor, value: Tensor, /, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    own, mask = _ORIGINALS[name][type(layer)], attention_mask
    formula = read_formula(own, name, layer, query.shape[-1], options)
    if not (formula and isinstance(mask, DocumentMask) and _shapes_fit(query, key, value, mask)):
        if isinstance(mask, DocumentMask):
            is_causal = name == "sdpa" and options.get("is_causal", getattr(layer, "is_causal", False))
            needs_no_mask = is_causal and mask.is_only_causal and mask.is_intact
            mask = None if needs_no_mask and _shapes_fit(query, key, value, mask) else mask.dense()
        return own.function(layer, query, key, value, mask, **options)
    function = attention if torch.compiler.is_compiling() else causal_attention
    return function(query, key, value, mask, *formula[:4]).transpose(1, 2).contiguous(), None


def read_formula(own: OriginalAttention, name: str, layer: Any, width: int, options: Any) -> Formula | None:
    """Returns what a call of the implementation `name` computes, or None if it may be more than we know."""
    scale = options.get("scaling")
    if scale is None and name == "sdpa":
        scale = width**-0.5
    is_plain = isinstance(scale, int | float) and scale > 0 and all(options.get(o) is None for o in own.other_options)
    if not (own.is_known and is_plain):
        return None
    soft_cap = options.get("softcap") if own.has_soft_cap else None
    sinks = getattr(layer, "sinks", None) if own.has_sinks else None
    dropout = options.get("dropout", 0.0) if name == "sdpa" or layer.training else 0.0
    return Formula(scale, soft_cap, sinks, float(dropout), name == "eager")


def _shapes_fit(query: Tensor, key: Tensor, value: Tensor, mask: DocumentMask) -> bool:
    if mask.window is not None and mask.window < 1:  # some models make such a mask for layers that they do not have
        return False
    batch, heads, length, width = query.shape
    is_grouped = heads % key.shape[1] == 0 and key.shape == (batch, key.shape[1], length, width)
    return is_grouped and value.shape[:3] == key.shape[:3] and mask.shape == (batch, 1, length, length)
