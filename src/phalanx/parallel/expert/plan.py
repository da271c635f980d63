"""Finds a model's experts by its own `ep_plan`, decides how they are split, and refuses what cannot be."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NoReturn

from torch import nn

from phalanx.distributed.layout import Holders, TensorSplit
from phalanx.errors import ConfigError
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.patching import has_own_forward

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_ELSE = "use zero.stage 3 to shard it"


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """One layer's experts, whose weights are stacked along the first dimension."""

    name: str
    module: nn.Module  # what the model calls: the experts, or the outermost adapter around them
    experts: Any
    adapters: dict[str, Any]  # peft's wrappers, by the name of the projection that each adapts
    is_routed: bool  # whether a call names each token's experts; Llama 4 passes every token to every expert

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())

    @cached_property
    def projections(self) -> dict[str, nn.Parameter]:
        """The first projection and then the second, by name."""
        return {name: self.experts._parameters[name] for name in _PROJECTIONS if name in self.experts._parameters}

    @cached_property
    def is_transposed(self) -> bool:
        """Whether a projection has the shape [experts, inputs, outputs]."""
        return not self.is_routed or self.experts.is_transposed

    @property
    def first(self) -> nn.Parameter:
        return next(iter(self.projections.values()))

    @property
    def widths(self) -> tuple[int, int]:
        """Of a token that goes in, and of one that comes out."""
        inputs, outputs = (1, 2) if self.is_transposed else (2, 1)
        return self.first.shape[inputs], self.projections["down_proj"].shape[outputs]


@dataclass
class ExpertPlan:
    parts: int = 1  # the ranks that hold one copy of the experts: an expert group, and the tensor groups of its ranks
    layers: list[ExpertLayer] = field(default_factory=list)
    splits: dict[nn.Parameter, TensorSplit] = field(default_factory=dict)  # as the first rank has them

    @property
    def modules(self) -> list[nn.Module]:
        return [layer.module for layer in self.layers]

    def count(self, layer: ExpertLayer) -> int:
        return self.splits[layer.first].length

    def describe(self) -> Iterator[str]:
        if self.layers:
            experts = sum(map(self.count, self.layers))
            weights = sum(math.prod(split.shape) for split in self.splits.values())
            yield f"{weights:,} weights of {experts:,} experts are split over {self.parts} ranks"

    def require_whole_in_stages(self, holders: Holders) -> None:
        for layer in self.layers:
            places = {holders[parameter] for parameter in layer.parameters}
            if len(places) > 1 or len(places.pop()) > 1:
                _refuse(layer.name, "lies in several pipeline stages; split between blocks with pipeline.split")


def plan_experts(model: nn.Module, size: int, tensor_size: int = 1) -> ExpertPlan:
    plan = ExpertPlan(size * tensor_size)
    if size == 1:
        return plan
    dispatched, stacked = _planned(model)
    dispatched |= {module for module in model.modules() if is_hugging_face(module, "Llama4TextExperts")}  # has no plan
    wrappers = {m.base_layer: m for m in model.modules() if is_hugging_face(m, "BaseTunerLayer")}
    names = {module: name for name, module in model.named_modules()}
    for experts in (module for module in names if module in dispatched or _has_interface(module)):
        module, adapters = experts, {}
        while module in wrappers:
            module = wrappers[module]
            adapters[getattr(module, "parameter_name", "")] = module
        layer = ExpertLayer(names[module], module, experts, adapters, _has_interface(experts))
        _require_known(layer)
        plan.layers.append(layer)
        plan.splits |= _splits(layer, stacked, size, tensor_size)
    if not plan.layers:
        raise ConfigError(
            f"expert.size: {type(base_of(model)).__name__} has no experts that can be split. That takes a model of "
            f"transformers whose config has a base_model_ep_plan; remove the setting, and {_ELSE}"
        )
    uses = Counter(parameter for module in names for parameter in module.parameters(recurse=False))
    for layer in (layer for layer in plan.layers if any(uses[parameter] > 1 for parameter in layer.parameters)):
        _refuse(layer.name, f"shares a weight with another module; {_ELSE}")
    return plan


def _planned(model: nn.Module) -> tuple[set[nn.Module], set[nn.Parameter]]:
    """Returns the modules to which the plans dispatch tokens, and the parameters that hold a part for each expert."""
    dispatched: set[nn.Module] = set()
    stacked: set[nn.Parameter] = set()
    for owner in (module for module in model.modules() if is_hugging_face(module, "PreTrainedModel")):
        styles: dict[str, tuple[Any, set[Any]]] = {
            "ep_dispatch_experts": (owner.named_modules, dispatched),
            "grouped_gemm": (owner.named_parameters, stacked),
        }
        for pattern, style in (getattr(owner, "ep_plan", None) or {}).items():
            if style in styles:
                members, found = styles[style]
                matches = (each for name, each in members() if fnmatchcase(name.replace(".base_layer", ""), pattern))
                found.update(each for each in matches if not is_hugging_face(each, "BaseTunerLayer"))
    return dispatched, stacked


def _has_interface(module: nn.Module) -> bool:
    """Whether transformers chooses the implementation of this module, by attributes that describe its experts."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def _require_known(layer: ExpertLayer) -> None:
    """Refuses experts that may compute something else than their attributes describe, since their code is not run."""
    kind = type(layer.experts)
    author = next(cls for cls in kind.__mro__ if "forward" in vars(cls))
    is_known = (
        hasattr(kind.forward, "__wrapped__") if layer.is_routed else is_hugging_face(layer.experts, "Llama4TextExperts")
    )
    is_known &= layer.is_routed or author.__module__.startswith("transformers.")
    shapes = [parameter.shape for parameter in layer.projections.values() if parameter.is_floating_point()]
    if not is_known or len(shapes) != 2 or any(len(shape) != 3 or shape[0] != shapes[0][0] for shape in shapes):
        _refuse(layer.name, f"is a {kind.__name__}, which does not follow transformers' interface for experts; {_ELSE}")
    if any(map(has_own_forward, (layer.experts, *layer.adapters.values()))):
        _refuse(layer.name, f"has a replaced `forward`, which would not be run; restore it, or {_ELSE}")
    for projection, wrapper in layer.adapters.items():
        if not is_hugging_face(wrapper, "ParamWrapper") or projection not in layer.projections:
            _refuse(layer.name, f"has an adapter other than LoRA on {' or '.join(layer.projections)}; {_ELSE}")


def _splits(
    layer: ExpertLayer, stacked: set[nn.Parameter], size: int, tensor_size: int
) -> dict[nn.Parameter, TensorSplit]:
    count, parts = layer.first.shape[0], size * tensor_size
    if count < parts:
        times = f" times tensor.size {tensor_size}" if tensor_size > 1 else ""
        raise ConfigError(f"expert.size: {size}{times} is more than the {count} experts of {layer.name}")

    def split(parameter: nn.Parameter, dim: int, *, sections: int = 1, unit: int = 1) -> TensorSplit:
        lengths = (count * unit,) * sections
        return TensorSplit(tuple(parameter.shape), dim, lengths, parts, unit=unit, of_experts=True)

    splits = {}
    for name, parameter in layer.experts.named_parameters():
        if parameter in stacked or name.removesuffix("_bias") in layer.projections:
            if parameter.shape[:1] != (count,):
                _refuse(layer.name, f"has {count} experts, but its {name} has the shape {tuple(parameter.shape)}")
            splits[parameter] = split(parameter, 0)
    for wrapper in layer.adapters.values():
        for name, rank in wrapper.r.items():
            down, up = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
            splits[down] = split(down, 0, unit=rank)  # [experts * rank, inputs]
            splits[up] = split(up, 1, sections=rank)  # [outputs, rank * experts]
    return splits


def _refuse(name: str, problem: str) -> NoReturn:
    raise ConfigError(f"expert.size: {name} {problem}")
