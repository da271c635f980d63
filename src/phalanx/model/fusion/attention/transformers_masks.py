"""Reads the function by which transformers describes a mask, without evaluating it for every pair of tokens.

That function is put together from a few closures. A mask with a part that is not known here is built by transformers.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.model.fusion.attention.host_mirror import to_cpu


@dataclass
class MaskPattern:
    is_causal: bool = False
    window: int | None = None
    chunk: int | None = None  # a token sees only its own chunk of this many positions
    documents: Tensor | None = None  # [batch, length]: each token's document
    positions: Tensor | None = None  # [batch, length]: what chunks are counted in, if not the index in the sequence

    def bounds(self, batch: int, length: int) -> list[int]:
        """Returns the bounds for a `DocumentMask`. A chunk is a document of its own."""
        ends = set(range(0, batch * length + 1, length))
        if self.documents is not None:  # in a plan there are no values, and any two documents will do
            ends.update([1] if self.documents.is_meta else _change_points(to_cpu(self.documents)))
        if self.chunk and self.positions is not None and not self.positions.is_meta:
            ends.update(_change_points(to_cpu(self.positions) // self.chunk))
        elif self.chunk:
            ends.update(sample * length + start for sample in range(batch) for start in range(0, length, self.chunk))
        return sorted(ends)


def read_pattern(mask_function: Callable[..., Any]) -> MaskPattern | None:
    pattern = MaskPattern()
    return pattern if _read(mask_function, pattern) and pattern.is_causal else None


def _read(function: Any, pattern: MaskPattern) -> bool:
    """Narrows the pattern by one part of the mask, and tells whether that part is known."""
    maker, values = _inspect_closure(function)
    match maker, sorted(values):
        case "and_masks", ["mask_functions"]:
            return all(_read(part, pattern) for part in values["mask_functions"])
        case "or_masks", ["mask_functions"]:
            first, *others = values["mask_functions"]
            return all(map(_adds_nothing, others)) and _read(first, pattern)
        case "causal_mask_function", []:
            pattern.is_causal = True
        case "sliding_window_overlay", ["sliding_window"] if pattern.window is None:
            pattern.window = values["sliding_window"]
        case "chunked_overlay", ["chunk_size", "left_padding"] if pattern.chunk is None:
            pattern.chunk = values["chunk_size"]  # there is no padding without a padding mask
        case "packed_sequence_mask_function", ["packed_sequence_mask"] if pattern.documents is None:
            pattern.documents = values["packed_sequence_mask"]
        case "remap_positions_for_packed_sequence", ["mask_function", "position_ids"]:
            pattern.positions = values["position_ids"]  # they count up within a document, so only chunks move
            return _read(values["mask_function"], pattern)
        case _:
            return False
    return True


def _adds_nothing(function: Any) -> bool:
    """Whether it lets the tokens of an image see each other, and there is no image."""
    maker, values = _inspect_closure(function)
    images = values.get("block_sequence_ids") if maker == "blockwise_overlay" else None
    return images is not None and (images.is_meta or not (images >= 0).any())


def _inspect_closure(function: Any) -> tuple[str, dict[str, Any]]:
    """Returns the name of the transformers function that made a closure, and the values that the closure holds."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return "", {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, cells, strict=True))


def _change_points(numbers: Tensor) -> list[int]:
    """Returns the flat indices at which a value differs from the one before it."""
    return (torch.nonzero(numbers.flatten().diff()).flatten() + 1).tolist()
