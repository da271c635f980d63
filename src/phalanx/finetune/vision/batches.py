"""Adds images to a collated batch.

A model takes the images of all sequences as one list, so they are kept by sequence until the engine has chosen the
micro-batches. A micro-batch without an image gets the inputs of text alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx.finetune.vision.geometry import DocumentSpan, Geometry
from phalanx.finetune.vision.processor import ProcessedImage
from phalanx.model.batch import PerSample


class ImageDocument(NamedTuple):
    length: int
    images: Sequence[ProcessedImage]


class _Sequence(NamedTuple):
    images: list[dict[str, Tensor]]
    by_token: dict[str, Tensor]  # [..., 1, width]
    masks: dict[str, Tensor]  # [1, 1, width, width]


def with_images(
    inputs: dict[str, Any], sequences: Sequence[Sequence[ImageDocument]], geometry: Geometry
) -> dict[str, Any]:
    """Returns the inputs with the images of each sequence's documents."""
    images = [image for documents in sequences for document in documents for image in document.images]
    if not images:
        return inputs
    ids, samples = inputs["input_ids"], []
    types = token_types(ids, images)
    for index, documents in enumerate(sequences):
        by_token = {key: value[index : index + 1] for key, value in types.items()}
        spans = list(_spans(documents, {"input_ids": ids[index : index + 1], **by_token}, geometry))
        if geometry.has_mrope and "position_ids" in inputs:
            pictured = [span for span, document in zip(spans, documents, strict=True) if document.images]
            by_token["position_ids"] = geometry.positions(inputs["position_ids"][index], pictured)
        masks = geometry.masks(ids.shape[1], spans) if geometry.is_bidirectional else {}
        own = [image.tensors for document in documents for image in document.images]
        samples.append(_Sequence(own, by_token, masks))
    return inputs | {"images": PerSample(samples, _join)}


def token_types(ids: Tensor, images: Sequence[ProcessedImage]) -> dict[str, Tensor]:
    """Returns the inputs that mark an image's tokens, for M-RoPE or so that they attend to each other both ways."""
    marked = {}
    for key in images[0].token_types:
        pairs = torch.cat([torch.stack([image.ids, image.token_types[key]]) for image in images], dim=1)
        marked[key] = torch.zeros_like(ids)
        for token, kind in pairs[:, pairs[1] != 0].unique(dim=1).T.tolist() if pairs[1].any() else ():
            marked[key][ids == token] = kind
    return marked


def joined_images(images: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenates the images' tensors, and pads their other dimensions with zeros as the processors do."""
    joined = {}
    for key in images[0] if images else ():
        tensors = [image[key] for image in images]
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        joined[key] = torch.cat([_padded(tensor, shape) for tensor in tensors])
    return joined


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    padding = [side for dim in reversed(range(1, len(shape))) for side in (0, shape[dim] - tensor.shape[dim])]
    return pad(tensor, padding) if any(padding) else tensor


def _spans(
    documents: Sequence[ImageDocument], by_token: Mapping[str, Tensor], geometry: Geometry
) -> Iterator[DocumentSpan]:
    start = 0
    for length, images in documents:
        tokens, start = slice(start, start + length), start + length
        grids = [{key: value for key, value in each.tensors.items() if key in geometry.rope_inputs} for each in images]
        yield DocumentSpan(tokens, {key: value[:, tokens] for key, value in by_token.items()} | joined_images(grids))


def _join(samples: Sequence[_Sequence]) -> dict[str, Any]:
    if not (images := [image for sample in samples for image in sample.images]):
        return {}
    by_token = {key: torch.cat([sample.by_token[key] for sample in samples], dim=-2) for key in samples[0].by_token}
    masks = {kind: torch.cat([sample.masks[kind] for sample in samples]) for kind in sorted(samples[0].masks)}
    return joined_images(images) | by_token | ({"attention_mask": masks} if masks else {})
