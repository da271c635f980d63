"""Nested batches: tensors inside tuples, lists, mappings and dataclasses, with rows along dimension 0."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.runtime.device import upload

_SAMPLE = 4096  # elements of a tensor in a checksum
_EMBEDDINGS = ("inputs_embeds", "decoder_inputs_embeds")


class MicroBatch(NamedTuple):
    inputs: Any
    target: Any
    rows: int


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


def tensors_of(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def versions_of(tree: Any) -> list[int]:
    """They change when one of its tensors is written in place."""
    return [tensor._version for tensor in tensors_of(tree) if not tensor.is_inference()]


def place(tree: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Moves the tensors. If a compute type is given, floating ones that are no wider get a type that holds both."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = upload(leaf, device)
        if not dtype or not leaf.is_floating_point() or leaf.dtype == dtype or leaf.itemsize > dtype.itemsize:
            return leaf
        return leaf.to(dtype if leaf.itemsize < dtype.itemsize else torch.float32)

    return map_leaves(move, tree)


def place_inputs(inputs: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """No input is rounded, except embeddings: transformers takes the type of all its activations from them."""
    if not isinstance(inputs, Mapping):
        return place(inputs, device, dtype)
    placed = {key: place(value, device, None if key == "labels" else dtype) for key, value in inputs.items()}
    return placed | {key: placed[key].to(dtype) for key in _EMBEDDINGS if isinstance(placed.get(key), Tensor)}


def split_step(
    inputs: Any, target: Any, ready_made: Iterable[Any] | None, size: int | None, pieces: int = 1
) -> list[MicroBatch]:
    """A step's micro-batches: cut from one batch, or the script's own, which are taken as they are."""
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
    """Cuts a batch into parts of `size` rows, or without one into at most `pieces`; a batch of no rows gives none."""
    input_lengths, target_lengths = _lengths(inputs), _lengths(target)
    lengths = target_lengths + input_lengths
    if not lengths:
        raise UsageError("the batch holds no tensor with a first dimension, so it has no rows")
    rows = lengths[0]  # the loss is a mean over the target's rows, if the inputs' differ
    if rows == 0:
        return []
    if size is None and pieces > 1:
        size = -(-rows // pieces)
    if size is None or max(lengths) <= size:
        return [MicroBatch(inputs, target, rows)]
    if len(set(lengths)) > 1:
        raise UsageError(
            f"the batch cannot be cut into micro-batches of {size} rows, since its tensors have first dimensions "
            f"{sorted(set(lengths))}; pass micro_batches=[(inputs, target), ...] instead"
        )
    spans = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    return [MicroBatch(take_rows(inputs, s, rows), take_rows(target, s, rows), s.stop - s.start) for s in spans]


def checksum(batches: Sequence[MicroBatch]) -> int:
    """Of the shapes, and of a sample of the values that can be read without waiting for a device."""
    total = 0

    def add(leaf: Any) -> Any:
        nonlocal total
        if isinstance(leaf, Tensor):
            total = zlib.crc32(repr(leaf.shape).encode(), total)
            if leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_complex():
                sample = leaf.detach().flatten()[:: leaf.numel() // _SAMPLE + 1]
                total = zlib.crc32(sample.double().contiguous().numpy().data, total)
        return leaf

    map_leaves(add, [batch[:2] for batch in batches])
    return total


def count_rows(tree: Any) -> int:
    return next(iter(_lengths(tree)), 0)


def take_rows(tree: Any, span: slice, rows: int) -> Any:
    return map_leaves(lambda x: x[span] if _has_rows(x) or (_is_text_column(x) and len(x) == rows) else x, tree)


def without_rows(batch: Any, rows: int) -> Any:
    def check(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) and any(isinstance(v, Tensor) for v in getattr(leaf, "__dict__", {}).values()):
            raise UsageError(
                f"this rank needs a batch of no rows, and a {type(leaf).__name__} cannot be emptied; "
                "collate into tensors, tuples, mappings or dataclasses"
            )
        return leaf

    return take_rows(map_leaves(check, batch), slice(0), rows)


def join_rows(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """The outputs of several micro-batches as one. Scalars are averaged; what cannot be joined becomes None."""

    def join(*leaves: Any) -> Any:
        first = leaves[0]
        if isinstance(first, Tensor) and first.dim() == 0:
            return sum(leaf * count for leaf, count in zip(leaves, rows, strict=True)) / sum(rows)
        if isinstance(first, Tensor):
            dim = _row_dimension(leaves, rows)
            return None if dim is None else torch.cat(leaves, dim)
        if _is_text_column(first):
            return [text for leaf in leaves for text in leaf]
        return first if isinstance(first, int | float | str) and len(set(leaves)) == 1 else None

    return outputs[0] if len(outputs) == 1 else map_leaves(join, *outputs)


def _row_dimension(pieces: Sequence[Tensor], rows: Sequence[int]) -> int | None:
    """The first, unless the rows show in the second alone, as in an RNN's state. None if it could be either."""
    pairs = list(zip(pieces, rows, strict=True))
    if all(len(piece) == count for piece, count in pairs) or any(
        piece.shape[1:2] != (count,) for piece, count in pairs
    ):
        return 0
    if len(set(rows)) == 1 and len(pieces[0]) % rows[0] == 0:
        return None
    return 1


def _lengths(tree: Any) -> list[int]:
    lengths: list[int] = []

    def measure(leaf: Any) -> Any:
        lengths.extend([len(leaf)] if _has_rows(leaf) else [])
        return leaf

    map_leaves(measure, tree)
    return lengths


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def _is_text_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
