"""Puts a LoRA adapter on a model."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from phalanx.errors import ConfigError, first_line
from phalanx.finetune.model.adapter_files import open_adapter
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.finetune.model.lora_targets import adapter_settings, layer_advice, tokens_by_layer
from phalanx.finetune.tasks.interface import Task
from phalanx.model.huggingface import inside_token_wrapper, is_hugging_face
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
    if isinstance(head := inside_token_wrapper(model.get_output_embeddings()), nn.Linear):
        head.out_features, head.in_features = head.weight.shape  # peft swaps them in its copy of a tied head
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
    config.trainable_token_indices = tokens_by_layer(model, config, tokens, config.trainable_token_indices or {})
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
