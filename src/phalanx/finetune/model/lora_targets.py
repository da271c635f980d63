"""Decides what a new LoRA adapter covers, and says so in peft's terms."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import ConfigError
from phalanx.finetune.model.lora_config import LoraConfig

# peft refuses an adapter on the `out_proj` of these families, when it loads one too.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_FUSED = "gate_up_proj"


def adapter_settings(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """Returns keywords for `peft.LoraConfig`."""
    alpha = int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha  # servers read it as an integer
    parameters = _target_parameters(model, lora)
    # The gate and the up projection are one parameter. Each gets the rank, as in the families that peft converts.
    fused = [rf".*\.{_FUSED}"] if any(name.endswith(_FUSED) for name in parameters) else []
    settings = {
        "r": lora.rank,
        "lora_alpha": alpha,
        "rank_pattern": dict.fromkeys(fused, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(fused, 2 * alpha),
        "target_modules": _target_modules(model, lora, parameters),
        "target_parameters": parameters or None,
        "exclude_modules": _excluded(model, lora) or None,
        "modules_to_save": _modules_to_save(model, lora) or None,
    }
    if _saves_a_tied_layer(model, lora.modules_to_save):  # peft knows such a layer only by its usual names
        settings |= {
            "ensure_weight_tying": True,
            "modules_to_save": [*dict.fromkeys([*lora.modules_to_save, "lm_head"])],
        }
    return settings


def layer_advice(model: nn.Module) -> str:
    """Lists what a job may name, for the message of a refusal."""
    holders = (name for name, module in model.named_modules() if _holds_a_matrix(module))
    names = {name.rpartition(".")[2] for name in (*holders, *_expert_parameters(model))}
    return f"the layers of {type(model).__name__} are {', '.join(sorted(names))}"


def tokens_by_layer(
    model: Any, config: Any, tokens: Sequence[int], earlier: Mapping[str, Sequence[int]]
) -> dict[str, list[int]] | None:
    """Returns peft's `trainable_token_indices`, for the embedding and the head unless `config` trains that weight.

    A layer's `earlier` tokens come first. peft lets a tied head follow by itself.
    """
    names = {module: f".{name}" for name, module in model.named_modules()}
    targets = () if isinstance(config.target_modules, str) else config.target_modules or ()
    trained = tuple(f".{name}" for name in (*targets, *(config.modules_to_save or ())))
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    taken = {layer.weight for layer in layers if names[layer].endswith(trained)}
    by_layer = {}
    for layer in layers:
        # The last component is also the layer's name inside a model with a vision tower.
        last = names[layer].rpartition(".")[2]
        kept = next((own for name, own in earlier.items() if name.rpartition(".")[2] == last), ())
        if (kept or tokens) and layer.weight not in taken:
            taken.add(layer.weight)
            is_unique = sum(name.endswith(last) for name in names.values()) == 1
            by_layer[last if is_unique else names[layer][1:]] = list(dict.fromkeys([*kept, *tokens]))
    return by_layer or None


def _target_parameters(model: nn.Module, lora: LoraConfig) -> list[str]:
    if isinstance(lora.target_parameters, list):
        for target in lora.target_parameters:
            if not any(_is_named(name, [target]) and p.dim() in (2, 3) for name, p in model.named_parameters()):
                raise ConfigError(f"lora.target_parameters: {type(model).__name__} has no matrix '{target}'")
        return list(lora.target_parameters)
    experts = [name for name in _expert_parameters(model) if not _is_inside(name, lora.modules_to_save)]
    if isinstance(lora.targets, str):  # the last two components are the same in every class of a family
        return sorted({".".join(name.split(".")[-2:]) for name in experts})
    wanted = list(lora.targets)
    wanted += [
        name.removesuffix("gate_proj") + _FUSED
        for name in lora.targets
        if name.endswith("gate_proj") and name.removesuffix("gate_proj") + "up_proj" in lora.targets
    ]
    found = ((name, target) for target in wanted for name in experts if _is_named(name, [target]))
    return sorted({target if "." in target else ".".join(name.split(".")[-2:]) for name, target in found})


def _target_modules(model: nn.Module, lora: LoraConfig, parameters: list[str]) -> str | list[str] | None:
    """Leaves out the names that stand only for fused experts, or peft would warn that they match no module."""
    if isinstance(lora.targets, str):
        return lora.targets
    modules = [name for name, _ in model.named_modules()]
    unfused = [name.replace(_FUSED, half) for name in parameters for half in ("gate_proj", "up_proj", _FUSED)]
    kept = []
    for target in lora.targets:
        is_of_experts = any(_is_named(name, [target]) for name in unfused)
        if not is_of_experts or any(_is_named(name, [target]) for name in modules):
            kept.append(target)
    return kept or None


def _expert_parameters(model: nn.Module) -> Iterator[str]:
    """Names the trainable weights that hold the matrices of all experts, which are in no linear layer."""
    for path, module in model.named_modules():
        kind = type(module).__name__
        if "Expert" in kind and not re.search("Router|Gating|Norm", kind) and not isinstance(module, nn.Linear):
            for name, parameter in module.named_parameters(prefix=path, recurse=False):
                is_bias = name.endswith("bias")
                if parameter.dim() in (2, 3) and parameter.requires_grad and not is_bias:
                    yield name


def _excluded(model: Any, lora: LoraConfig) -> list[str]:
    """Returns the layers that the targets would match, and that are frozen or cannot have an adapter."""
    modules = dict(model.named_modules())
    if isinstance(lora.targets, list):
        return [name for name, module in modules.items() if _is_named(name, lora.targets) and _is_frozen(module)]
    linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    excluded = [name for name, module in linear.items() if _is_frozen(module) or not _is_one_matmul(module)]
    if model.config.model_type in _MAMBA_FAMILIES:
        # The mixer multiplies by the weight of `dt_proj`, and never calls it.
        excluded += [last for last in ("out_proj", "dt_proj") if any(_is_named(name, [last]) for name in linear)]
    return excluded


def _is_one_matmul(layer: nn.Linear) -> bool:
    """False for a subclass that returns more, as Llama 4's router does, or multiplies in groups, as DeepSeek-V4's."""
    if type(layer).forward is nn.Linear.forward:
        return True
    try:
        with torch.no_grad():
            output = layer(layer.weight.new_zeros(3, layer.in_features))
    except RuntimeError:
        return False
    return isinstance(output, Tensor) and output.shape == (3, layer.out_features)


def _modules_to_save(model: nn.Module, lora: LoraConfig) -> list[str]:
    names = [name for name, module in model.named_modules() if next(module.parameters(), None) is not None]
    for wanted in lora.modules_to_save:
        if not any(_is_named(name, [wanted]) for name in names):
            known = sorted({last for name in names if (last := name.rpartition(".")[2]) and not last.isdigit()})
            raise ConfigError(
                f"lora.modules_to_save: there is no module '{wanted}'; "
                f"the modules of {type(model).__name__} are {', '.join(known)}"
            )
        if isinstance(lora.targets, list) and wanted in lora.targets:
            raise ConfigError(f"lora.modules_to_save: '{wanted}' is in lora.targets too; remove it from one of them")
    return list(lora.modules_to_save)


def _saves_a_tied_layer(model: Any, modules_to_save: Sequence[str]) -> bool:
    """A head with a bias does not count, since peft's tied copy would drop that. It then trains apart."""
    tables = embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not hasattr(model, "lm_head") or embedding.weight is not head.weight or head.bias is not None:
        return False
    return any(_is_named(name, modules_to_save) for name, module in model.named_modules() if module in tables)


def _is_named(name: str, endings: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def _is_inside(name: str, modules: Sequence[str]) -> bool:
    return any(f".{module}." in f".{name}" for module in modules)


def _is_frozen(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and not weight.requires_grad


def _holds_a_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() == 2 for parameter in module.parameters(recurse=False))
