"""Reads the function by which transformers describes a mask, without evaluating it for every pair of tokens.

That function is put together from a few closures. A mask with a part that is not known here is built by transformers.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.model.fusion.attention.host_mirror import on_host


@dataclass
class Pattern:
    is_causal: bool = False
    window: int | None = None
    chunk: int | None = None  # a token sees only its own run of this many positions
    documents: Tensor | None = None  # [rows, length]: each token's document
    positions: Tensor | None = None  # [rows, length]: what chunks are counted in, if not the place in the row

    def bounds(self, rows: int, length: int) -> list[int]:
        """As `DocumentMask` has them. A chunk is a document of its own."""
        ends = set(range(0, rows * length + 1, length))
        if self.documents is not None:  # in a plan there are no values, and any two documents will do
            ends.update([1] if self.documents.is_meta else _changes(on_host(self.documents)))
        if self.chunk and self.positions is not None and not self.positions.is_meta:
            ends.update(_changes(on_host(self.positions) // self.chunk))
        elif self.chunk:
            ends.update(row * length + start for row in range(rows) for start in range(0, length, self.chunk))
        return sorted(ends)


def read_pattern(mask_function: Callable[..., Any]) -> Pattern | None:
    pattern = Pattern()
    return pattern if _read(mask_function, pattern) and pattern.is_causal else None


def _read(function: Any, pattern: Pattern) -> bool:
    """Narrows the pattern by one part of the mask, and tells whether that part is known."""
    maker, held = _opened(function)
    match maker, sorted(held):
        case "and_masks", ["mask_functions"]:
            return all(_read(part, pattern) for part in held["mask_functions"])
        case "or_masks", ["mask_functions"]:
            first, *others = held["mask_functions"]
            return all(map(_adds_nothing, others)) and _read(first, pattern)
        case "causal_mask_function", []:
            pattern.is_causal = True
        case "sliding_window_overlay", ["sliding_window"] if pattern.window is None:
            pattern.window = held["sliding_window"]
        case "chunked_overlay", ["chunk_size", "left_padding"] if pattern.chunk is None:
            pattern.chunk = held["chunk_size"]  # there is no padding without a padding mask
        case "packed_sequence_mask_function", ["packed_sequence_mask"] if pattern.documents is None:
            pattern.documents = held["packed_sequence_mask"]
        case "remap_positions_for_packed_sequence", ["mask_function", "position_ids"]:
            pattern.positions = held["position_ids"]  # they count up within a document, so only chunks move
            return _read(held["mask_function"], pattern)
        case _:
            return False
    return True


def _adds_nothing(function: Any) -> bool:
    """Whether it lets the tokens of an image see each other, and there is no image."""
    maker, held = _opened(function)
    images = held.get("block_sequence_ids") if maker == "blockwise_overlay" else None
    return images is not None and (images.is_meta or not (images >= 0).any())


def _opened(function: Any) -> tuple[str, dict[str, Any]]:
    """The function of transformers' that made a closure, and the values that it holds."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return "", {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, cells, strict=True))


def _changes(numbers: Tensor) -> list[int]:
    """Where a value differs from the one before it, with the rows laid end to end."""
    return (torch.nonzero(numbers.flatten().diff()).flatten() + 1).tolist()
