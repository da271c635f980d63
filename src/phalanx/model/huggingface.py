"""Recognises Hugging Face objects without importing their libraries."""

from collections.abc import Mapping, Sequence
from typing import Any


def is_hugging_face(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of transformers or peft."""
    return any(
        cls.__name__ in class_names and cls.__module__.startswith(("transformers.", "peft."))
        for cls in type(value).__mro__
    )


def base_of(model: Any) -> Any:
    """Returns the model inside peft's wrapper, or the model itself."""
    return model.get_base_model() if is_hugging_face(model, "PeftModel") else model


def inside_token_wrapper(layer: Any) -> Any:
    """Returns the layer that one of peft's wrappers stands for: its trained copy, or the original.

    A wrapper for trainable tokens differs from the original only in its `weight`.
    """
    if is_hugging_face(layer, "ModulesToSaveWrapper"):
        return layer.modules_to_save[layer.active_adapters[0]]
    return layer.original_module if is_hugging_face(layer, "TrainableTokensWrapper") else layer


def passes_cache(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call has a key-value cache among its arguments."""
    return any(is_hugging_face(value, "Cache") for value in (*args, *kwargs.values()))
