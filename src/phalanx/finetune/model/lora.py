"""Puts a LoRA adapter on a model on the meta device."""

from collections.abc import Sequence
from typing import Any

import torch

from phalanx.errors import ConfigError, first_line
from phalanx.finetune.config import LoraConfig
from phalanx.finetune.tasks.interface import Task


def with_adapter(
    model: Any, lora: LoraConfig, task: Task, tokens: Sequence[int] = (), revision: str | None = None
) -> Any:
    """Wraps the model with peft. The adapter also trains the embeddings of `tokens`. `revision` is the hub's."""
    import peft  # it takes seconds, which other jobs are spared

    layers = {name.rpartition(".")[2] for name, module in model.named_modules() if _holds_a_matrix(module)}
    advice = f"the layers of {type(model).__name__} are {', '.join(sorted(layers))}"
    alpha: Any = int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha  # servers read it as an integer
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
        task_type=task.peft_task_type,
        trainable_token_indices=tokens_by_layer(model, lora, tokens),
        exclude_modules=routers(model, lora),
        revision=revision,
    )
    try:
        with torch.device("meta"):
            adapted: Any = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"lora.targets: {first_line(error).split('. ')[0]}; {advice}") from None
    # peft is content if any one target matches.
    found = [f".{name}" for name in adapted.targeted_module_names]
    for target in sorted(adapted.active_peft_config.target_modules) if isinstance(lora.targets, list) else ():
        if not any(name.endswith(f".{target}") for name in found):
            raise ConfigError(f"lora.targets: there is no layer '{target}'; {advice}")
    if config.trainable_token_indices:
        from phalanx.finetune.model.token_layer import avoid_host_waits

        avoid_host_waits(adapted)
    return adapted


def routers(model: Any, lora: LoraConfig) -> list[str] | None:
    """Returns the routers that `all-linear` would match although they return several tensors, as Llama 4's do."""
    linear = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    names = [name for name, module in linear if type(module).__name__.endswith("Router")]
    return names if names and lora.targets == "all-linear" else None


def tokens_by_layer(model: Any, lora: LoraConfig, tokens: Sequence[int]) -> dict[str, list[int]] | None:
    """Returns peft's `trainable_token_indices`, for the embedding and the head unless LoRA targets that weight.

    peft lets a tied head follow by itself.
    """
    names = {module: f".{name}" for name, module in model.named_modules()}
    targets = tuple(f".{target}" for target in lora.targets) if isinstance(lora.targets, list) else ()
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    taken = {layer.weight for layer in layers if names[layer].endswith(targets)}
    by_layer = {}
    for layer in layers:
        if tokens and layer.weight not in taken:
            taken.add(layer.weight)
            # The last component is also the layer's name inside a model with a vision tower.
            last = names[layer].rpartition(".")[2]
            is_unique = sum(name.endswith(last) for name in names.values()) == 1
            by_layer[last if is_unique else names[layer][1:]] = list(tokens)
    return by_layer or None


def _holds_a_matrix(module: torch.nn.Module) -> bool:
    return any(parameter.dim() == 2 for parameter in module.parameters(recurse=False))
