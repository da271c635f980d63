"""Runs a causal layer on a packed batch so that each document starts from an empty state.

`run_by_document` works for any such layer: documents of similar length become the rows of a batch, padded on the right,
where a causal layer cannot see it. `run_varlen` is for layers whose kernels take the documents' boundaries. All indices
are computed on the CPU, so the host never waits for the GPU.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.model.fusion.attention import DocumentMask
from phalanx.model.fusion.attention.host_mirror import unmirrored
from phalanx.runtime.device import upload
from phalanx.runtime.torch_private import DisableTorchFunction, tree_leaves, tree_map_only

# About how many tokens take as long as one more call of a layer. A group of documents may have that much padding.
_TOKENS_PER_CALL = {"cpu": 64, "cuda": 2048}


class Documents(NamedTuple):
    """Where the documents of a batch lie."""

    batch: int
    length: int
    bounds: tuple[int, ...]  # 0, and where each document ends when the sequences are concatenated

    def between(self, start: int, stop: int) -> "Documents":
        """Returns the documents of `batch[:, start:stop]`."""
        rows, places = np.divmod(self.bounds, self.length)
        bounds = rows * (stop - start) + places.clip(start, stop) - start
        return Documents(self.batch, stop - start, tuple(np.unique(bounds).tolist()))


class _Group(NamedTuple):
    """The documents that run in one call."""

    spans: list[tuple[int, int]]  # each one's start and end, from the longest
    tokens: Tensor  # [documents, width]: each slot's index in the concatenated sequences; padding repeats the last


class _Grouping(NamedTuple):
    groups: list[_Group]
    tokens: Tensor  # those of all groups, flattened
    slots: Tensor  # the inverse: each token's place among them


def run_by_document(
    documents: Documents,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    may_pad: bool = True,
) -> Any:
    """Calls `forward` for each group of documents, and packs the results. One that is not per token becomes None."""
    device = _first_tensor(args, kwargs).device
    grouping = _grouping(documents, device, _TOKENS_PER_CALL.get(device.type, 0) if may_pad else 0)
    parts: dict[int, Sequence[Tensor]] = {}

    def part_of(tensor: Tensor, number: int) -> Tensor:
        if id(tensor) not in parts:
            parts[id(tensor)] = _split(unmirrored(tensor), documents, grouping)
        return parts[id(tensor)][number]

    results = []
    for number in range(len(grouping.groups)):
        own_args, own_kwargs = tree_map_only(Tensor, lambda tensor: part_of(tensor, number), (args, kwargs))  # noqa: B023
        results.append(forward(*own_args, **own_kwargs))
    return _join(results, documents, grouping)


def run_varlen(
    documents: Documents, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls `forward` on the batch as one sequence, with the boundaries under the names that transformers passes on."""
    shape, total = (documents.batch, documents.length), documents.bounds[-1]

    def reshaped(tensor: Tensor, before: tuple[int, int], after: tuple[int, int]) -> Tensor:
        return tensor.reshape(*after, *tensor.shape[2:]) if tensor.shape[:2] == before else tensor

    boundaries = _boundaries(documents, _first_tensor(args, kwargs).device)
    args, kwargs = tree_map_only(Tensor, lambda tensor: reshaped(tensor, shape, (1, total)), (args, kwargs))
    result = forward(*args, **{**kwargs, **boundaries})
    return tree_map_only(Tensor, lambda tensor: reshaped(tensor, (1, total), shape), result)


@lru_cache(maxsize=8)
def spaced_places(documents: Documents, gap: int, device: torch.device) -> Tensor:
    """Returns each token's index in one sequence that has `gap` empty places between the documents."""
    lengths = np.diff(documents.bounds)
    return _tensor(np.arange(documents.bounds[-1]) + gap * np.arange(len(lengths)).repeat(lengths), device)


def _first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))


@lru_cache(maxsize=8)  # the layers of one forward share them, and so does its recomputation
def _boundaries(documents: Documents, device: torch.device) -> dict[str, Tensor]:
    lengths = np.diff(documents.bounds)
    numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]
    bounds = np.array(documents.bounds, dtype=np.int32)
    return {
        "seq_idx": _tensor(numbers, device),
        "cu_seq_lens_q": _tensor(bounds, device),
        "cu_seqlens_cpu": _tensor(bounds, torch.device("cpu")),  # or flash-linear-attention reads them from the GPU
    }


@lru_cache(maxsize=8)
def _grouping(documents: Documents, device: torch.device, most_padding: int) -> _Grouping:
    groups: list[list[tuple[int, int]]] = []
    width = padding = 0
    for start, end in sorted(pairwise(documents.bounds), key=lambda span: span[0] - span[1]):
        padding += width - (end - start)
        if not groups or padding > most_padding:
            groups.append([])
            width, padding = end - start, 0
        groups[-1].append((start, end))
    tokens, is_real = [], []
    for spans in groups:
        starts, ends = np.array(spans).T[:, :, None]
        unclipped = starts + np.arange((ends - starts).max())
        tokens.append(np.minimum(unclipped, ends - 1))
        is_real.append((unclipped < ends).ravel())
    flat = np.concatenate([each.ravel() for each in tokens])
    real_slots = np.flatnonzero(np.concatenate(is_real))
    slots = np.empty_like(real_slots)
    slots[flat[real_slots]] = real_slots
    on_device = _tensor(flat, device)
    with DisableTorchFunction(), torch.inference_mode(False):
        parts = on_device.split([each.size for each in tokens])
        made = [_Group(spans, part.view(len(spans), -1)) for spans, part in zip(groups, parts, strict=True)]
    return _Grouping(made, on_device, _tensor(slots, device))


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    """Each pipeline stage makes its own indices, so there is nothing to replay."""
    with DisableTorchFunction(), torch.inference_mode(False):
        return upload(torch.from_numpy(values), device)


def _split(tensor: Tensor, documents: Documents, grouping: _Grouping) -> Sequence[Tensor]:
    """Returns an argument as each group gets it, going by its shape."""
    batch, length, _ = documents
    groups, shape = grouping.groups, tuple(tensor.shape)
    if isinstance(tensor, DocumentMask) and tensor.is_intact:
        return [_document_mask(tensor, group) for group in groups]
    if shape[1:] == (1, length, length):
        return [_dense_mask(tensor.expand(batch, -1, -1, -1), group) for group in groups]
    if shape == (batch, length + 1):  # how many tokens come before each, for attention that selects or pools its keys
        return [tensor[:1, : group.tokens.shape[1] + 1].repeat(len(group.spans), 1) for group in groups]
    if shape[1:] == (batch, length) and not tensor.is_floating_point():  # positions on several axes
        return [tensor.flatten(1)[:, group.tokens] for group in groups]
    if shape[:2] in ((batch, length), (1, length)):
        by_token = tensor.expand(batch, *shape[1:]).flatten(0, 1).index_select(0, grouping.tokens)
        parts = by_token.split([group.tokens.numel() for group in groups])
        return [part.unflatten(0, group.tokens.shape) for part, group in zip(parts, groups, strict=True)]
    return [tensor] * len(groups)


def _document_mask(mask: DocumentMask, group: _Group) -> DocumentMask:
    """Keeps the boundaries that lie inside a document, which are those of chunked attention."""
    with DisableTorchFunction():
        packed = mask.bounds.tolist()
    width, bounds = group.tokens.shape[1], [0]
    for row, (start, end) in enumerate(group.spans):
        inside = packed[bisect_right(packed, start) : bisect_right(packed, end - 1)]
        bounds += [*(row * width + bound - start for bound in inside), (row + 1) * width]
    return DocumentMask.of(bounds, width, mask.device, window=mask.window, dtype=mask.dtype)


def _dense_mask(mask: Tensor, group: _Group) -> Tensor:
    length, tokens = mask.shape[-1], group.tokens
    places = tokens % length
    own = mask[:, 0][tokens[:, :1, None] // length, places[:, :, None], places[:, None, :]]
    is_padding = tokens.diff(prepend=tokens[:, :1] - 1) == 0
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return own.masked_fill(is_padding[:, None, :], hidden)[:, None]


def _join(results: Sequence[Any], documents: Documents, grouping: _Grouping) -> Any:
    if isinstance(results[0], tuple):
        return tuple(_join(parts, documents, grouping) for parts in zip(*results, strict=True))
    pairs = zip(results, grouping.groups, strict=True)
    if not all(isinstance(result, Tensor) and result.shape[:2] == group.tokens.shape for result, group in pairs):
        return None
    if len({result.shape[2:] for result in results}) > 1:  # attention weights, whose heads happen to match the width
        return None
    by_slot = torch.cat([result.flatten(0, 1) for result in results])
    return by_slot.index_select(0, grouping.slots).unflatten(0, (documents.batch, documents.length))
