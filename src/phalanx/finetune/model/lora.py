"""Puts a LoRA adapter on a model."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from phalanx.errors import ConfigError, first_line
from phalanx.finetune.model import lora_targets
from phalanx.finetune.model.adapter_files import open_adapter
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.finetune.model.lora_targets import adapter_settings, layer_advice
from phalanx.finetune.tasks.interface import Task
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, wrap_method


def with_adapter(
    model: Any, lora: LoraConfig, task: Task, tokens: Sequence[int] = (), revision: str | None = None
) -> Any:
    """Wraps a model on the meta device with peft, for training.

    The adapter also trains the embeddings of `tokens`. `revision` is the hub's.
    """
    # They import peft, which takes seconds that other jobs are spared.
    from phalanx.finetune.model.expert_adapters import keep_experts_low_rank
    from phalanx.finetune.model.token_layer import avoid_host_waits

    with torch.device("meta"):
        adapted = with_plain_adapter(model, lora, task, tokens, revision)
    avoid_host_waits(adapted)
    keep_experts_low_rank(adapted)
    if lora.dropout:
        _add_dropout(adapted, lora.dropout)
    return adapted


def with_plain_adapter(
    model: Any, lora: LoraConfig, task: Task, tokens: Sequence[int] = (), revision: str | None = None
) -> Any:
    """Wraps a model in peft's own layers, without dropout. A layer that is already frozen gets no adapter."""
    import peft

    if lora.adapter:
        config = open_adapter(lora.adapter).config_for(model)
    else:
        config = peft.LoraConfig(**adapter_settings(model, lora))
    config.task_type, config.revision = task.peft_task_type, revision
    config.trainable_token_indices = lora_targets.tokens_by_layer(
        model, config, tokens, config.trainable_token_indices or {}
    )
    named = [] if lora.adapter or isinstance(config.target_modules, str) else sorted(config.target_modules or ())
    advice = layer_advice(model)
    try:
        adapted: Any = peft.get_peft_model(model, config)
    except ValueError as error:
        key = "adapter" if lora.adapter else "targets"
        raise ConfigError(f"lora.{key}: {first_line(error).split('. ')[0]}; {advice}") from None
    # peft is content if any one target matches. It turns some names into targets of fused experts.
    found = [f".{name}" for name in adapted.targeted_module_names]
    for target in named:
        if target in config.target_modules and not any(name.endswith(f".{target}") for name in found):
            raise ConfigError(f"lora.targets: there is no layer '{target}' that is trained; {advice}")
    _reach_mamba_projections(adapted)
    return adapted


def _add_dropout(model: Any, rate: float) -> None:
    """Goes around peft, which neither builds nor loads an adapter that has both dropout and fused experts."""
    layers: list[Any] = [module for module in model.modules() if is_hugging_face(module, "LoraLayer")]
    for layer in layers:
        layer.lora_dropout.update({name: nn.Dropout(rate) for name in layer.lora_dropout})
    if not model.targeted_parameter_names:
        model.active_peft_config.lora_dropout = rate


def _reach_mamba_projections(model: nn.Module) -> None:
    """In training, a Mamba mixer hands its projections' weights to one kernel, which would skip their adapters."""
    for mixer in model.modules():
        is_adapted = any(is_hugging_face(getattr(mixer, name, None), "LoraLayer") for name in ("x_proj", "out_proj"))
        if is_adapted and not is_hugging_face(mixer, "BaseTuner", "PeftModel", "AuxiliaryTrainingWrapper"):
            names = inspect.unwrap(type(mixer).forward).__code__.co_names
            if {"mamba_inner_fn", "mamba2_split_conv1d_scan_combined"}.intersection(names):
                wrap_method(mixer, "forward", partial(_with_separate_kernels, mixer), ExitStack(), Order.KERNEL)


def _with_separate_kernels(mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The mixer's own flag chooses its kernels, and nothing else. Its children stay in training mode."""
    is_training, mixer.training = mixer.training, False
    try:
        return forward(*args, **kwargs)
    finally:
        mixer.training = is_training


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
