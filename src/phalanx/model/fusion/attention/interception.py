"""Hands the attention call of a layer to other code, whichever implementation the layer would have called."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.fusion.attention.operator import causal_attention
from phalanx.model.fusion.attention.transformers_backend import PREFIX, SETTING, read_formula
from phalanx.model.fusion.attention.transformers_models import (
    OriginalAttention,
    asks_for,
    calls_the_interface,
    original_attention,
)

_PREFIX = "phalanx_intercepted_"


@dataclass(frozen=True)
class AttentionCall:
    layer: nn.Module
    mask: Any
    is_causal: bool  # whether having no mask means a causal one
    formula: Formula | None  # None unless the call is known to compute just that
    options: Mapping[str, Any]
    function: Callable[..., Any] | None = None  # that of a call without a formula
    is_flash: bool = False  # whether that function takes each head by itself, and reads nothing of the layer's heads

    def run(self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Any:
        assert self.function
        return self.function(self.layer, query, key, value, self.mask, **options)


# Takes the call and [batch, heads, length, width] thrice. Returns [batch, length, heads, width], and any weights.
Handler = Callable[[AttentionCall, Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]]
_HANDLER: ContextVar[Handler] = ContextVar("handler")


def can_intercept(layer: Any) -> bool:
    """Whether the layer calls transformers' attention interface, and would do so under another name too."""
    if not (calls_the_interface(layer.__class__) and hasattr(layer, "config")):
        return False
    name = _implementation(layer)
    parts: set[Any] = {type(part) for part in layer.modules()}
    return _original(layer.__class__, name) is not None and not any(asks_for(name, part) for part in parts)


def calls_sdpa(layer: nn.Module) -> bool:
    """Whether the layer's own `forward` calls torch's attention."""
    code = getattr(type(layer).forward, "__code__", None)
    return code is not None and "scaled_dot_product_attention" in code.co_names


@contextmanager
def intercepting(layer: Any, handler: Handler) -> Iterator[None]:
    """Surrounds a call of a layer that `can_intercept` or `calls_sdpa` accepts."""
    if not calls_the_interface(layer.__class__):
        with _InterceptSdpa(layer, handler):
            yield
        return
    token = _HANDLER.set(handler)
    try:
        with _named(layer, _registered(_implementation(layer))):
            yield
    finally:
        _HANDLER.reset(token)


def _implementation(layer: Any) -> str:
    return str(layer.config._attn_implementation).removeprefix(PREFIX)


@contextmanager
def _named(layer: Any, implementation: str) -> Iterator[None]:
    settings = vars(layer.config)
    before, settings[SETTING] = settings.get(SETTING), implementation
    try:
        yield
    finally:
        settings[SETTING] = before


@cache
def _registered(name: str) -> str:
    from transformers import AttentionInterface

    AttentionInterface.register(_PREFIX + name, partial(_attend, name))
    return _PREFIX + name


@cache
def _original(kind: type, name: str) -> OriginalAttention | None:
    from transformers import AttentionInterface

    known = original_attention(kind, name) if name in ("sdpa", "eager") else None
    if known is None and name in AttentionInterface():
        return OriginalAttention(AttentionInterface()[name], is_known=False)
    return known


def _attend(
    name: str, layer: Any, query: Tensor, key: Tensor, value: Tensor, /, attention_mask: Any, **options: Any
) -> Any:
    own = _original(layer.__class__, name)
    assert own
    wants_weights = name == "eager" and (options.get("output_attentions") or layer.config.output_attentions)
    formula = None if wants_weights else read_formula(own, name, layer, query.shape[-1], options)
    is_causal = options.get("is_causal")
    is_causal = name == "sdpa" and (getattr(layer, "is_causal", True) if is_causal is None else is_causal)
    call = AttentionCall(layer, attention_mask, is_causal, formula, options, own.function, "flash" in name)
    with _named(layer, name):
        return _HANDLER.get()(call, query, key, value)


class _InterceptSdpa(TorchFunctionMode):
    def __init__(self, layer: nn.Module, handler: Handler) -> None:
        super().__init__()
        self._layer, self._handler = layer, handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._sdpa(*args, **(kwargs or {}))
        if function is causal_attention:  # the fused layer has got there first
            query, key, value, _, scale = args
            return self._sdpa(query, key, value, is_causal=True, scale=scale)
        return function(*args, **(kwargs or {}))

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        formula = Formula(query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout_p)
        call = AttentionCall(self._layer, attn_mask, is_causal, formula, {})
        return self._handler(call, query, key, value)[0].transpose(1, 2)
