"""Turns off the key-value cache of transformers' models.

With a cache each block changes its argument, so it can be neither recomputed, nor compiled once, nor sent to another
pipeline stage. Inputs that ask for a cache still get one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import UsageError
from phalanx.model.huggingface import is_hugging_face, passes_cache
from phalanx.model.patching import Order, wrap_method
from phalanx.runtime.device import host_copy_of
from phalanx.runtime.torch_private import DisableTorchFunction


@contextmanager
def cache_off(configs: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for config in configs:
            if default := getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", default)
                config.use_cache = False
        yield


def train_without_caches(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if is_hugging_face(module, "PreTrainedModel") and hasattr(module.config, "use_cache"):
            wrap_method(
                module,
                "forward",
                partial(_without_cache_in_training, module.config),
                undo,
                Order.KV_CACHE,
                role="optional",
            )


def refuse_implicit_caches(model: nn.Module, undo: ExitStack) -> None:
    """Guards layouts that turn the cache off. With one, transformers lets packed documents see each other."""
    outermost: Any = next((module for module in model.modules() if is_hugging_face(module, "PreTrainedModel")), None)
    if outermost is not None and getattr(outermost.config.get_text_config(), "use_cache", False):
        wrap_method(outermost, "forward", partial(_refuse_if_ambiguous, outermost), undo, Order.ENTRY, role="optional")


def _without_cache_in_training(config: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with cache_off([config] if torch.is_grad_enabled() else []):
        return forward(*args, **kwargs)


def _refuse_if_ambiguous(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    positions = kwargs.get("position_ids")
    is_implicit = kwargs.get("use_cache") is None and kwargs.get("attention_mask") is None
    if is_implicit and type(positions) is Tensor and not passes_cache(args, kwargs):
        with DisableTorchFunction():
            on_cpu = host_copy_of(positions)
            is_packed = bool(((positions if on_cpu is None else on_cpu).diff() != 1).any())
        if is_packed and not model.is_gradient_checkpointing:  # which turns the cache off in one process too
            raise UsageError(
                "position_ids restart, but the model's config has use_cache on, with which transformers lets packed "
                "documents see each other; this layout trains without a cache, so pass use_cache=False in the inputs"
            )
    return forward(*args, **kwargs)
