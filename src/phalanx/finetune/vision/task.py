"""Supervised fine-tuning on samples with images."""

import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import ConfigError, DataError, Error, first_line
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.packing import Collated, PackedSequence, collate
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.interface import ProbeResults, ReadFp32, ReferenceTerm
from phalanx.finetune.tasks.sft.probes import close, probing
from phalanx.finetune.tasks.sft.reference import CausalLMReferenceLoss
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.finetune.vision.batches import ImageDocument, joined_images, token_types, with_images
from phalanx.finetune.vision.files import ImageFiles, unpack_images
from phalanx.finetune.vision.geometry import Geometry
from phalanx.finetune.vision.processor import ProcessedImage, Processor
from phalanx.finetune.vision.reader import ImageReader
from phalanx.model.batch import place, split_batch
from phalanx.record import recorder

_COMPARED = 4  # the last tokens of a prompt, whose logits the probe compares


class ImageSFTTask(SFTTask):
    def __init__(self, config: Any, processor: Processor, files: ImageFiles) -> None:
        self._config, self.processor, self._files = config, processor, files

    def build_reader(self, data: DataConfig, tokenizer: Any, max_length: int) -> ImageReader:
        return ImageReader(data, tokenizer, max_length, processor=self.processor, files=self._files)

    def collate(self, sequences: Sequence[PackedSequence], **options: Any) -> Collated:
        inputs, target = super().collate(sequences, **options)
        _ = self.processor.probe_prompt  # so that the threads do not each load the processor
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pending = [[(len(each), pool.submit(self.images_of, each)) for each in sequence] for sequence in sequences]
            documents = [
                [ImageDocument(length, images.result()) for length, images in sequence] for sequence in pending
            ]
        return with_images(inputs, documents, self._geometry), target

    def images_of(self, example: Example) -> list[ProcessedImage]:
        """Reads and processes the images that an example has tokens for. One that was cut has only the first."""
        token, images = self.processor.token_id, []
        left = int(np.count_nonzero(example.ids == token))
        for stored in unpack_images(example.attachment):
            if left > 0:
                recorder.progress()
                images.append(self.processor.process(self._files.reopen(stored)))
                left -= int(np.count_nonzero(images[-1].ids == token))
        if left:
            paths = ", ".join(stored.path or "bytes" for stored in unpack_images(example.attachment))
            raise DataError(f"a sample has another number of image tokens than its images ({paths}) give")
        return images

    def build_reference_loss(self, model: Any) -> CausalLMReferenceLoss:
        return _ReferenceLoss(model, self)

    def probe(self, model: Any, length: int, read_fp32: ReadFp32, *, pack: bool, on_gpu: bool) -> ProbeResults:
        """Keeps a short cut only if it also gives the model's own logits for a prompt with images."""
        found, name = super().probe(model, length, read_fp32, pack=pack, on_gpu=on_gpu), type(model).__name__
        plain = found._replace(packed=False, with_positions=False)
        try:
            with probing(model, read_fp32):
                own = _last_logits(model, self.processor.probe_prompt.inputs)[0]
                for results in dict.fromkeys([found, plain]):
                    if close(own, _last_logits(model, self._probe_batch(results))[-1]):
                        return results
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:  # whatever the model's own code raises
            cause = f"fails on a batch with images ({first_line(error)})"
        else:
            cause = "gives other logits for images in a batch than alone"
        raise ConfigError(f"model: {name} {cause}, so phalanx train cannot train it on them; use phalanx.Engine")

    def _probe_batch(self, results: ProbeResults) -> dict[str, Any]:
        """Returns a batch whose last sequence ends with the probe prompt, and has it behind an image if packed."""
        prompt = self.processor.probe_prompt
        documents = [(prompt.inputs["input_ids"][0], prompt.images)]
        if results.packed:
            documents.insert(0, (torch.cat([prompt.images[-1].ids, documents[0][0][-1:]]), prompt.images[-1:]))
        examples = [Example(ids.int().numpy(), np.zeros(len(ids), bool)) for ids, _ in documents]
        text = examples[-1].piece(len(examples[-1]) - _COMPARED, len(examples[-1]))
        inputs, target = collate([[text], examples], results.packed, with_positions=results.with_positions)
        sequences = [[ImageDocument(len(text), [])], [ImageDocument(len(ids), images) for ids, images in documents]]
        [batch] = split_batch(with_images(inputs, sequences, self._geometry), target, None)
        return batch.inputs

    @cached_property
    def _geometry(self) -> Geometry:
        inputs = self.processor.probe_prompt.inputs
        return Geometry(self._config, {key: inputs[key] for key in self.processor.probe_prompt.images[0].token_types})


class _ReferenceLoss(CausalLMReferenceLoss):
    """Gives the model each sample's images, and leaves the positions to it."""

    def __init__(self, model: Any, task: ImageSFTTask) -> None:
        super().__init__(model)
        self._task = task

    def term_of_sample(self, sample: Example) -> ReferenceTerm:
        term = super().term_of_sample(sample)
        if images := self._task.images_of(sample):
            term.inputs.update(joined_images([image.tensors for image in images]))
            term.inputs.update(token_types(term.inputs["input_ids"], images))
        return term


def _last_logits(model: Any, inputs: dict[str, Any]) -> Tensor:
    options = {"logits_to_keep": _COMPARED} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    inputs = place(inputs, next(model.get_input_embeddings().parameters()).device) | {"use_cache": False}
    return model(**inputs, **options).logits[:, -_COMPARED:]
