"""Gives a rank's share of a batch the padding that the whole batch would have.

A collator pads to the longest sample that it is given, and many results depend on that: a softmax over positions, a
model without an attention mask, a loss over all logits. Only the collator knows what to pad with, and on which side.
So it collates the share again, beside the longer samples, and their rows are then dropped.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.model.batch import map_leaves, tensors_of

Widths = list[list[int]]  # of each tensor of a batch, its sizes after the first


def widths_of(batch: Any) -> Widths:
    return [list(tensor.shape[1:]) for tensor in tensors_of(batch)]


def wider_shares(by_share: Sequence[Widths | None], own: int) -> list[int]:
    """Returns a widest share for each dimension in which another is wider than share `own`."""
    form = [len(sizes) for sizes in by_share[own] or ()]
    flat = {
        share: [size for sizes in widths for size in sizes]
        for share, widths in enumerate(by_share)
        if widths is not None and [len(sizes) for sizes in widths] == form
    }
    shares = list(flat)
    columns = zip(flat[own], zip(*flat.values(), strict=True), strict=True)
    return sorted({shares[sizes.index(max(sizes))] for size, sizes in columns if size < max(sizes)})


def padded_like(batch: Any, wider: Any, rows: range, total: int) -> Any:
    """Returns `batch` with the padding of `wider`, whose `total` samples include its own, as the given `rows`.

    A collator may sort them, or give several rows for each. If it packs or draws random numbers they are not found,
    and `batch` is kept.
    """
    own, theirs = tensors_of(batch), tensors_of(wider)
    if len(own) != len(theirs) or widths_of(batch) == widths_of(wider):
        return batch
    pairs = [(tensor, wide) for tensor, wide in zip(own, theirs, strict=True) if tensor.shape[1:] != wide.shape[1:]]
    each = max(len(pairs[0][0]) // len(rows), 1)  # rows of a sample, such as a chosen and a rejected answer
    if each > 1 and any((tensor.shape[1], wide.shape[1]) == (len(rows), total) for tensor, wide in pairs):
        return batch  # its samples may lie along the second dimension
    rows, total = range(each * rows.start, each * rows.stop), each * total
    if any(tensor.shape[:1] != (len(rows),) or wide.shape[:1] != (total,) for tensor, wide in pairs):
        return batch
    found = list(rows)
    if not all(_only_adds_padding(wide[found], tensor) for tensor, wide in pairs):
        found = _find_rows(own, theirs, len(rows), total)
    padded = {id(tensor): wide[found] for tensor, wide in pairs if found}
    return map_leaves(lambda leaf: padded.get(id(leaf), leaf), batch) if found else batch


def _find_rows(own: list[Tensor], theirs: list[Tensor], samples: int, total: int) -> list[int]:
    """Returns where each sample lies in the wider batch, or nothing if one is missing or has two different matches."""
    both = zip(own, theirs, strict=True)
    pairs = [(tensor, wide) for tensor, wide in both if tensor.shape[:1] == (samples,) and wide.shape[:1] == (total,)]
    found = []
    for sample in range(samples):
        matches = [
            row
            for row in range(total)
            if all(_only_adds_padding(wide[row, None], tensor[sample, None]) for tensor, wide in pairs)
        ]
        if not matches or any(not torch.equal(wide[row], wide[matches[0]]) for row in matches for _, wide in pairs):
            return []
        found.append(matches[0])
    return found


def _only_adds_padding(wide: Tensor, narrow: Tensor) -> bool:
    if wide.dim() != narrow.dim() or len(wide) != len(narrow):
        return False
    at_start = tuple(slice(size) for size in narrow.shape)
    at_end = tuple(slice(-size, None) for size in narrow.shape)
    return torch.equal(wide[at_start], narrow) or torch.equal(wide[at_end], narrow)
