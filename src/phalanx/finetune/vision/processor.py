"""A model's processor, as far as images go: the text that an image becomes, and the tensors for the vision tower."""

import copy
import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from phalanx.errors import ConfigError, DataError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

FILES = ("processor_config.json", "preprocessor_config.json", "chat_template.json")
_PROBE_SIZES = ((64, 64), (96, 32))
_REMEMBERED_SIZES = 4096
# It needs a package that only its videos use, and treats images as the other does.
_SAME_FOR_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}
_TEXT_INPUTS = ("input_ids", "attention_mask", "text_replacement_offsets")


class ProcessedImage(NamedTuple):
    text: str  # which replaces the processor's image token
    ids: Tensor  # of that text
    token_types: dict[str, Tensor]  # such as `mm_token_type_ids`, with a value for each of `ids`
    tensors: dict[str, Tensor]  # such as `pixel_values`


class ProbePrompt(NamedTuple):
    """A prompt with generated images, on which the job's handling of images is compared with the processor's own."""

    images: list[ProcessedImage]
    inputs: dict[str, Tensor]  # the processor's, for the whole prompt


def fetch_processor_files(name: str, **options: Any) -> Any:
    """Downloads those of `FILES` that a model has, and returns the processor's chat template if there is one."""
    with suppress(OSError):  # only images need these settings, and `Processor` reports them as missing
        transformers.utils.cached_file(name, "preprocessor_config.json", **options)
    return transformers.ProcessorMixin.get_processor_dict(name, **options)[0].get("chat_template")


class Processor:
    """Is loaded when the first image needs it, so text alone needs neither Pillow nor the processor's files."""

    def __init__(self, name: str, folder: Path, config: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self.name, self.folder, self.settings = name, folder, settings
        self._config, self._tokenizer = config, tokenizer
        self._texts: dict[tuple[int, int], str] = {}
        # The token whose embeddings the model replaces with the tower's output.
        self.token_id: int | None = getattr(config, "image_token_id", None)

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return self._processor.image_token

    def text_of(self, image: "Image") -> str:
        """Returns the text that replaces `token`. It depends only on the image's size."""
        if image.size not in self._texts:
            if len(self._texts) == _REMEMBERED_SIZES:
                self._texts.clear()
            self._texts[image.size] = self.process(image).text
        return self._texts[image.size]

    def process(self, image: "Image") -> ProcessedImage:
        token = self.token
        try:
            found = self._run(token, [image], return_text_replacement_offsets=True)
            [[replacement]] = found["text_replacement_offsets"]
        except Exception as error:  # each processor has errors of its own
            size = f"{image.width} x {image.height}"
            raise DataError(f"the processor of {self.name} refuses an image of {size}: {first_line(error)}") from None
        inputs = {key: value for key, value in found.items() if key not in _TEXT_INPUTS}
        types = {key: inputs.pop(key)[0] for key in list(inputs) if key.endswith("token_type_ids")}
        tensors = {key: torch.as_tensor(value) for key, value in inputs.items()}
        return ProcessedImage(replacement["replacement"], found["input_ids"][0], types, tensors)

    @cached_property
    def probe_prompt(self) -> ProbePrompt:
        """Refuses a processor that does more to a prompt than to replace each image's token."""
        words, token = ("a\n", "b ", " c d e f"), self.token
        images = _generated_images()
        try:
            processed = list(map(self.process, images))
            whole = self._run(token.join(words), images)
        except Exception as error:  # each processor has errors of its own
            raise ConfigError(f"model: the processor of {self.name} cannot be used: {first_line(error)}") from None
        text = "".join(word + image.text for word, image in zip(words, processed, strict=False)) + words[-1]
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        if ids != whole["input_ids"][0].tolist() or self.token_id not in ids:
            raise ConfigError(
                f"model: the processor of {self.name} does not replace each image with image tokens in its place, "
                "which phalanx train needs; train it with phalanx.Engine"
            )
        return ProbePrompt(processed, {key: torch.as_tensor(value) for key, value in whole.items()})

    def _run(self, text: str, images: Sequence["Image"], **options: Any) -> Any:
        return self._processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **options
        )

    @cached_property
    def _processor(self) -> Any:
        if not importlib.util.find_spec("PIL"):
            raise ConfigError("data: images need Pillow; install it with `pip install pillow`")
        try:
            return self._load()
        except ConfigError:
            raise
        except Exception as error:  # each file format under from_pretrained has errors of its own
            raise ConfigError(f"model: the processor of {self.name} cannot be loaded: {first_line(error)}") from None

    def _load(self) -> Any:
        """Builds the processor without its parts for video and audio, which need torchvision and other packages."""
        folder = str(self.folder)
        images = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        known = images.valid_kwargs.__annotations__
        if unknown := [key for key in self.settings if key not in known]:
            raise ConfigError(
                f"vision.processor: {type(images).__name__} has no setting '{unknown[0]}'; "
                f"it has {', '.join(sorted(known))}"
            )
        stored, _ = images.get_image_processor_dict(folder)
        if self.settings:
            images = type(images).from_dict(stored | copy.deepcopy(dict(self.settings)))
        settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        name = settings.get("processor_class") or stored.get("processor_class")
        by_config: Any = transformers.PROCESSOR_MAPPING
        name = name or by_config[type(self._config)].__name__
        own: Any = getattr(transformers, _SAME_FOR_IMAGES.get(name, name))
        accepting_none = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
        # Some processors add tokens, and the job's tokenizer is exported.
        parts = {"image_processor": images, "tokenizer": copy.deepcopy(self._tokenizer)}
        return accepting_none.from_dict(settings | dict.fromkeys(own.get_attributes()) | parts)  # type: ignore[attr-defined]


def _generated_images() -> list["Image"]:
    from PIL import Image

    generator = np.random.default_rng(0)
    return [Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _PROBE_SIZES]
