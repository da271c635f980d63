"""Fits a job's model to its data: whether it is opened with its vision tower, and which of its parts are trained."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.config import split_name
from phalanx.finetune.data.corpus import Corpus
from phalanx.finetune.data.hub_data import names_hub_data
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.finetune.vision.config import VisionConfig
from phalanx.finetune.vision.files import ImageFiles
from phalanx.finetune.vision.parts import Part, is_wrapper_only, parts_of, sees_images
from phalanx.finetune.vision.processor import Processor
from phalanx.finetune.vision.references import holds_images
from phalanx.finetune.vision.task import ImageSFTTask

_PLANNED_ROWS = 1000  # in which a plan looks for an image


def reading_images(source: ModelSource, job: JobConfig) -> ModelSource:
    """Returns the source with a task that reads images, if the model and the objective take them."""
    if not sees_images(source.config):
        if job.vision != VisionConfig():
            raise ConfigError(f"vision: {job.model} has no vision tower; remove the section")
        return source
    if type(source.task) is not SFTTask:
        return source
    processor = Processor(job.model, source.folder, source.config, source.tokenizer, job.vision.processor)
    files = ImageFiles(job.data.paths[0], job.vision.image_folder)
    return replace(source, task=ImageSFTTask(source.config, processor, files))


def for_corpus(source: ModelSource, job: JobConfig, corpus: Corpus) -> ModelSource:
    """Returns the source of `reading_images` as the data needs it. Text alone is trained as on any language model."""
    if not isinstance(source.task, ImageSFTTask):
        return _with_parts(source, job, has_images=False)
    has_images = any(next(examples.with_attachments(), None) for examples in (corpus.train, corpus.validation))
    return _with_parts(source if has_images else replace(source, task=SFTTask()), job, has_images=has_images)


def for_plan(source: ModelSource, job: JobConfig) -> ModelSource:
    """Returns the source as the job will probably open it. Of the data it reads only the first rows of local files."""
    has_images = sees_images(source.config) and type(source.task) is SFTTask
    return _with_parts(source, job, has_images=has_images and (job.vision != VisionConfig() or _shows_images(job)))


def image_tokens(source: ModelSource) -> set[int]:
    """Returns the tokens that the processor writes for images, on which the model has been trained."""
    images = source.task.processor.probe_prompt.images if isinstance(source.task, ImageSFTTask) else []
    return {token for image in images for token in image.ids.tolist()}


def require_parts(model: Any, source: ModelSource, vision: VisionConfig) -> None:
    """Refuses a setting for a part that the model lacks, or that LoRA has left without anything to train."""
    if not source.has_images:
        return
    name, parts = type(model).__name__, parts_of(model)
    for part, is_frozen in (("tower", vision.freeze_tower), ("projector", vision.freeze_projector)):
        if is_frozen == "auto":
            continue
        if part not in parts.values():
            raise ConfigError(f"vision.freeze_{part}: no {part} is found in {name}; remove the key")
        if not (is_frozen or any(parameter.requires_grad for parameter, its in parts.items() if its == part)):
            raise ConfigError(
                f"vision.freeze_{part}: no layer of the {part} of {name} has an adapter; "
                "name one in lora.targets, or the whole module in lora.modules_to_save"
            )


def _with_parts(source: ModelSource, job: JobConfig, *, has_images: bool) -> ModelSource:
    if not sees_images(source.config):
        return source
    return replace(source, has_images=has_images, frozen=tuple(_frozen(source, job, has_images)))


def _frozen(source: ModelSource, job: JobConfig, has_images: bool) -> Iterator[Part]:
    # Text gives these parts no gradient. Where the causal class has them, stored checkpoints hold them as trained.
    is_idle = not has_images and is_wrapper_only(source.config)
    is_pretrained = has_images and not job.from_scratch
    usual = {"tower": is_idle or is_pretrained, "projector": is_idle or (is_pretrained and bool(job.lora))}
    if usual["tower"] if job.vision.freeze_tower == "auto" else job.vision.freeze_tower:
        yield "tower"
    if usual["projector"] if job.vision.freeze_projector == "auto" else job.vision.freeze_projector:
        yield "projector"
    if is_idle or has_images:
        yield "audio"


def _shows_images(job: JobConfig) -> bool:
    for data in job.data.each_source:
        with suppress(DataError):  # the job reports it later
            rows = () if names_hub_data(data.name) else read_rows(data, split_name(data.split))
            if any(holds_images(row, data.columns) for _, row in islice(rows, _PLANNED_ROWS)):
                return True
    return False
