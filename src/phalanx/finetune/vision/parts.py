"""Tells a vision-language model's parts from each other: the language model, the vision tower and the projector."""

from collections.abc import Collection
from typing import Any, Literal

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from phalanx.errors import ConfigError

Part = Literal["tower", "projector", "audio"]


def sees_images(config: Any) -> bool:
    """Returns whether this is the config of a causal language model inside a wrapper that takes images."""
    text = config.get_text_config()
    is_decoder = text is not config and not (config.is_encoder_decoder or text.is_encoder_decoder)
    return is_decoder and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def is_wrapper_only(config: Any) -> bool:
    """Returns whether transformers opens such a model only as a whole, even for text."""
    return sees_images(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def parts_of(model: Any) -> dict[nn.Parameter, Part]:
    """Returns the part of each parameter that is not the language model's."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    encoder = model.get_encoder(modality="image")  # the model itself if it has none
    tower = set() if language.intersection(encoder.parameters()) else set(encoder.parameters())
    parts: dict[nn.Parameter, Part] = {}
    for name, parameter in model.named_parameters():
        if parameter in tower and "merger" not in name:  # Qwen and GLM keep their projector inside the tower
            parts[parameter] = "tower"
        elif parameter not in language:
            parts[parameter] = "audio" if "audio" in name else "projector"
    return parts


def freeze(model: Any, frozen: Collection[Part]) -> None:
    for parameter, part in parts_of(model).items() if frozen else ():
        if part in frozen:
            parameter.requires_grad_(False)


def require_whole_sequences(model: Any) -> None:
    """Refuses sequence parallelism with images for a model that adds their features between its blocks."""
    if any("deepstack" in name for name, _ in model.named_parameters()):
        raise ConfigError(
            f"tensor.sequence_parallel: {type(model).__name__} adds image features between its blocks, where it needs "
            "the whole sequence; turn it off"
        )
