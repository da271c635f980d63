"""Applies the adapters of fused experts to the tokens, as LoRA does in a linear layer.

peft adds them to the weights in every forward. That keeps a whole copy of each layer's experts until backward, however
the weights are sharded or quantized, computes a gradient of that size, and leaves no place for dropout.
"""

from functools import cache
from typing import Any, NamedTuple

from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.integrations import moe

from phalanx.model.fusion.overrides import with_globals

_ALIGNMENT = 8  # a grouped matmul needs rows of a multiple of 16 bytes
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def keep_experts_low_rank(model: nn.Module) -> None:
    """Changes the adapters of the experts that transformers runs as grouped matmuls. Others stay peft's own."""
    for module in model.modules():
        if type(module) is ParamWrapper:
            experts, adapted = module.get_base_layer(), _wrappers_in(module)
            if hasattr(experts, "is_transposed") and module.num_experts > 1 and adapted.keys() <= set(_PROJECTIONS):
                module.__class__ = _ExpertsAdapter


class _ExpertsAdapter(ParamWrapper):
    """Each parameter has a wrapper, and they nest. The outermost runs the experts for all."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        experts: Any = self.get_base_layer()
        is_grouped = experts.config._experts_implementation in ("auto", "grouped_mm")
        if not is_grouped or self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        return _grouped_forward()(_AdaptedExperts(experts, _wrappers_in(self)), x, *args, **kwargs)


class _AdaptedWeight(NamedTuple):
    weight: Tensor
    adapter: Any


class _AdaptedExperts:
    """Stands for the experts in transformers' code, which hands each weight to `_grouped_linear`."""

    def __init__(self, experts: nn.Module, adapters: dict[str, Any]) -> None:
        self._experts, self._adapters = experts, adapters

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return _AdaptedWeight(value, self._adapters[name]) if name in self._adapters else value


def _wrappers_in(layer: Any) -> dict[str, Any]:
    wrappers = {}
    while isinstance(layer, ParamWrapper):
        wrappers[layer.parameter_name], layer = layer, layer.base_layer
    return wrappers


@cache
def _grouped_forward() -> Any:
    return with_globals(moe.grouped_mm_experts_forward, {"_grouped_linear": _grouped_linear})


def _grouped_linear(tokens: Tensor, weight: Any, offsets: Tensor, **options: Any) -> Tensor:
    """`tokens` are sorted by their expert, and `offsets` say where each expert's end."""
    if not isinstance(weight, _AdaptedWeight):
        return moe._grouped_linear(tokens, weight, offsets, **options)
    result, adapter = moe._grouped_linear(tokens, weight.weight, offsets, **options), weight.adapter
    for name in adapter.active_adapters:
        padding = -adapter.r[name] % _ALIGNMENT
        down = adapter.lora_A[name].weight.unflatten(0, (adapter.num_experts, -1))  # [experts, rank, inputs]
        up = adapter.lora_B[name].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
        down, up = nn.functional.pad(down, (0, 0, 0, padding)), nn.functional.pad(up, (0, padding)).contiguous()
        low_rank = moe._grouped_linear(adapter.lora_dropout[name](tokens), down, offsets) * adapter.scaling[name]
        result = result + moe._grouped_linear(low_rank, up, offsets).to(result.dtype)
    return result
