"""Splits, joins and moves batches: tensors in tuples, lists, mappings and dataclasses, with samples along dim 0."""

import copy
import dataclasses
import statistics
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.runtime.device import upload

_CHECKSUM_ELEMENTS = 4096  # of each tensor
_EMBEDDINGS = ("inputs_embeds", "decoder_inputs_embeds")


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    samples: int


class PerSample:
    """Keyword inputs without a batch dimension, such as the patches of all images, kept apart for each sample.

    It is a value in a mapping of inputs. In each micro-batch, the keywords that `join` makes of its samples replace it.
    """

    def __init__(self, samples: Sequence[Any], join: Callable[[Sequence[Any]], Mapping[str, Any]]) -> None:
        self.samples, self.join = samples, join

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, span: slice) -> "PerSample":
        return PerSample(self.samples[span], self.join)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Rebuilds `tree` from `function(leaf, *the other trees' leaves)`. A list of strings is one leaf: a column."""
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value, *(other[key] for other in others))
        return mapped
    if isinstance(tree, list | tuple) and not _is_text_column(tree):
        items = [map_leaves(function, *values) for values in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            values = [getattr(each, field.name) for each in (tree, *others)]
            object.__setattr__(record, field.name, map_leaves(function, *values))
        return record
    return function(tree, *others)


def leaves_of(tree: Any) -> list[Any]:
    """Lists the leaves in the order of `map_leaves`, and rebuilds no container."""
    if isinstance(tree, Mapping):
        branches = list(tree.values())
    elif isinstance(tree, list | tuple) and not _is_text_column(tree):
        branches = list(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        branches = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    else:
        return [tree]
    return [leaf for branch in branches for leaf in leaves_of(branch)]


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def versions_of(tree: Any) -> list[int]:
    """Returns the tensors' version counters, which change when one of them is written in place."""
    return [tensor._version for tensor in tensors_of(tree) if not tensor.is_inference()]


def place(tree: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Moves the tensors to `device`. With a `dtype`, floating ones that are no wider get a dtype that holds both."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = upload(leaf, device)
        if not dtype or not leaf.is_floating_point() or leaf.dtype == dtype or leaf.itemsize > dtype.itemsize:
            return leaf
        return leaf.to(dtype if leaf.itemsize < dtype.itemsize else torch.float32)

    return map_leaves(move, tree)


def place_inputs(inputs: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Moves a model's inputs, and rounds only embeddings: transformers takes its activations' dtype from them."""
    if not isinstance(inputs, Mapping):
        return place(inputs, device, dtype)
    placed = {key: place(value, device, None if key == "labels" else dtype) for key, value in inputs.items()}
    return placed | {key: placed[key].to(dtype) for key in _EMBEDDINGS if isinstance(placed.get(key), Tensor)}


def split_step(
    inputs: Any, target: Any, ready_made: Iterable[Any] | None, size: int | None, pieces: int = 1
) -> list[MicroBatch]:
    """Returns a step's micro-batches: split from one batch, or the script's own, which are taken as they are."""
    if ready_made is None:
        return split_batch(inputs, target, size, pieces)
    if inputs is not None or target is not None:
        raise UsageError("pass either inputs and a target, or micro_batches, not both")
    batches = []
    for pair in ready_made:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError("each of micro_batches should be a pair (inputs, target); the target may be None")
        batches += split_batch(pair[0], pair[1], None)
    return batches


def split_batch(inputs: Any, target: Any, size: int | None, pieces: int = 1) -> list[MicroBatch]:
    """Splits a batch into micro-batches of `size` samples, or else into at most `pieces`. An empty one gives none."""
    per_sample, broadcast = _separate_broadcast_inputs(inputs)
    lengths = (_lengths(target) + _lengths(per_sample)) or _lengths(broadcast)
    if not lengths:
        raise UsageError("the batch holds no tensor with a first dimension, so it has no samples")
    samples = lengths[0]  # the loss is a mean over the target's samples, if the inputs have another number
    if samples == 0:
        return []
    if size is None and pieces > 1:
        size = -(-samples // pieces)
    if size is None or max(lengths) <= size:
        return [MicroBatch(_joined(inputs), target, samples)]
    if len(set(lengths)) > 1:
        raise UsageError(_describe_uneven_lengths(per_sample, lengths, size))
    batches = []
    for start in range(0, samples, size):
        span = slice(start, min(start + size, samples))
        sliced = _slice_samples(per_sample, span, samples)
        for key, value in broadcast.items():
            sliced[key] = value
        batches.append(MicroBatch(_joined(sliced), _slice_samples(target, span, samples), span.stop - span.start))
    return batches


def _joined(inputs: Any) -> Any:
    apart = [value for value in inputs.values() if isinstance(value, PerSample)] if isinstance(inputs, Mapping) else []
    if not apart:
        return inputs
    others = {key: value for key, value in inputs.items() if not isinstance(value, PerSample)}
    return others | {key: value for each in apart for key, value in each.join(each.samples).items()}


def _separate_broadcast_inputs(inputs: Any) -> tuple[Any, dict[str, Tensor]]:
    """Takes out `position_ids` of shape [1, length], which transformers broadcasts over the samples."""
    positions = inputs.get("position_ids") if isinstance(inputs, Mapping) else None
    if not (isinstance(positions, Tensor) and positions.dim() == 2 and len(positions) == 1):
        return inputs, {}
    rest = map_leaves(lambda leaf: leaf, inputs)  # a copy of the same type
    rest["position_ids"] = None
    return rest, {"position_ids": positions}


def _describe_uneven_lengths(inputs: Any, lengths: list[int], size: int) -> str:
    usual = statistics.mode(lengths)
    named = inputs.items() if isinstance(inputs, Mapping) else ()
    odd = [f"{key} has {length}" for key, value in named for length in sorted(set(_lengths(value)) - {usual})]
    details = f" ({', '.join(odd)})" if odd else ""
    expand = "repeat a tensor that all samples share with .expand(batch_size, ...), or " if 1 in lengths else ""
    return (
        f"the batch cannot be split into micro-batches of {size} samples, since its tensors have first dimensions "
        f"{sorted(set(lengths))}{details}; {expand}pass micro_batches=[(inputs, target), ...] instead"
    )


def checksum(batches: Sequence[MicroBatch]) -> int:
    """Hashes the tensors' shapes, and some of the values that can be read without waiting for a GPU."""
    total = 0
    for tensor in tensors_of([(batch.inputs, batch.target) for batch in batches]):
        total = zlib.crc32(repr(tensor.shape).encode(), total)
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_complex():
            values = tensor.detach().flatten()[:: tensor.numel() // _CHECKSUM_ELEMENTS + 1]
            total = zlib.crc32(values.double().contiguous().numpy().data, total)
    return total


def count_samples(tree: Any) -> int:
    return next(iter(_lengths(tree)), 0)


def _slice_samples(tree: Any, span: slice, samples: int) -> Any:
    def take(leaf: Any) -> Any:
        return leaf[span] if _has_batch_dim(leaf) or (_is_text_column(leaf) and len(leaf) == samples) else leaf

    return map_leaves(take, tree)


def without_samples(batch: Any, samples: int) -> Any:
    """Returns an empty batch with the structure of `batch`."""
    for leaf in leaves_of(batch):
        if not isinstance(leaf, Tensor) and any(isinstance(v, Tensor) for v in getattr(leaf, "__dict__", {}).values()):
            raise UsageError(
                f"this rank needs a batch of no samples, and a {type(leaf).__name__} cannot be emptied; "
                "collate into tensors, tuples, mappings or dataclasses"
            )
    return _slice_samples(batch, slice(0), samples)


def concat_outputs(outputs: Sequence[Any], samples: Sequence[int]) -> Any:
    """Concatenates the outputs of micro-batches. Scalars are averaged, and what cannot be joined becomes None."""

    def join(*leaves: Any) -> Any:
        first = leaves[0]
        if isinstance(first, Tensor) and first.dim() == 0:
            return sum(leaf * count for leaf, count in zip(leaves, samples, strict=True)) / sum(samples)
        if isinstance(first, Tensor):
            dim = _batch_dim(leaves, samples)
            return None if dim is None else torch.cat(leaves, dim)
        if _is_text_column(first):
            return [text for leaf in leaves for text in leaf]
        return first if isinstance(first, int | float | str) and len(set(leaves)) == 1 else None

    return outputs[0] if len(outputs) == 1 else map_leaves(join, *outputs)


def _batch_dim(pieces: Sequence[Tensor], samples: Sequence[int]) -> int | None:
    """Returns 0, or 1 if only that dimension counts the samples, as in an RNN's state. None if it could be either."""
    fits_first = all(len(piece) == count for piece, count in zip(pieces, samples, strict=True))
    fits_second = all(piece.shape[1:2] == (count,) for piece, count in zip(pieces, samples, strict=True))
    if fits_first or not fits_second:
        return 0
    if len(set(samples)) == 1 and len(pieces[0]) % samples[0] == 0:
        return None
    return 1


def _lengths(tree: Any) -> list[int]:
    return [len(leaf) for leaf in leaves_of(tree) if _has_batch_dim(leaf)]


def _has_batch_dim(leaf: Any) -> bool:
    return isinstance(leaf, PerSample) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)


def _is_text_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
