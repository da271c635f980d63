"""Adds images to a collated batch.

A model takes the images of all sequences as one list, so they are kept by sequence until the engine has chosen the
micro-batches. A micro-batch without an image gets the inputs of text alone.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from phalanx.finetune.vision.processor import ProcessedImage
from phalanx.model.batch import PerSample

RopeIndex = Callable[..., tuple[Tensor, Tensor]]  # a model's `get_rope_index`


class Document(NamedTuple):
    length: int
    images: Sequence[ProcessedImage]


class _Sequence(NamedTuple):
    images: list[dict[str, Tensor]]
    by_token: dict[str, Tensor]  # [..., 1, width]


def with_images(
    inputs: dict[str, Any], sequences: Sequence[Sequence[Document]], rope_index: RopeIndex | None
) -> dict[str, Any]:
    """Returns the inputs with the images of each sequence's documents."""
    images = [image for documents in sequences for document in documents for image in document.images]
    if not images:
        return inputs
    ids, samples = inputs["input_ids"], []
    types = token_types(ids, images)
    for index, documents in enumerate(sequences):
        by_token = {key: value[index : index + 1] for key, value in types.items()}
        if rope_index and "position_ids" in inputs:
            own = {"input_ids": ids[index : index + 1], **by_token}
            by_token["position_ids"] = _positions(inputs["position_ids"][index], own, documents, rope_index)
        samples.append(_Sequence([image.tensors for document in documents for image in document.images], by_token))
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
    for key in images[0]:
        tensors = [image[key] for image in images]
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        joined[key] = torch.cat([_padded(tensor, shape) for tensor in tensors])
    return joined


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    padding = [side for dim in reversed(range(1, len(shape))) for side in (0, shape[dim] - tensor.shape[dim])]
    return pad(tensor, padding) if any(padding) else tensor


def _positions(
    text: Tensor, by_token: Mapping[str, Tensor], documents: Sequence[Document], rope_index: RopeIndex
) -> Tensor:
    """Returns M-RoPE's positions [4, 1, width]: those of the text, which part the documents, then time, row and column.

    The model would count through the whole sequence, so it is asked for each document alone.
    """
    positions, start = text.repeat(4, 1, 1), 0
    names = inspect.signature(rope_index).parameters
    for length, images in documents:
        if images:
            known = {key: value[:, start : start + length] for key, value in by_token.items()}
            known |= joined_images([{k: v for k, v in image.tensors.items() if k in names} for image in images])
            positions[1:, :, start : start + length] = rope_index(**{k: v for k, v in known.items() if k in names})[0]
        start += length
    return positions


def _join(samples: Sequence[_Sequence]) -> dict[str, Tensor]:
    if not (images := [image for sample in samples for image in sample.images]):
        return {}
    by_token = {key: torch.cat([sample.by_token[key] for sample in samples], dim=-2) for key in samples[0].by_token}
    return joined_images(images) | by_token
