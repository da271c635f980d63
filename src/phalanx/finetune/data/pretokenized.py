"""Reads samples that are tokens already, with the columns by which transformers and TRL mask, pad and pack them."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from phalanx.errors import DataError
from phalanx.finetune.data.config import TOKEN_MASKS
from phalanx.finetune.data.json_values import Number, brief, decoded
from phalanx.finetune.data.tokens import Example

_IGNORED = -100


def read_documents(cells: Mapping[str, Any], vocabulary: int) -> list[Example]:
    """Returns a row's documents without their padding. No token is added. `vocabulary` bounds the ids."""
    if cells.get("input_ids") is None:
        raise DataError("'input_ids' is missing")
    columns = {name: _numbers(value, name) for name, value in cells.items() if value not in (None, "")}
    ids, lengths = columns.get("input_ids", np.zeros(0, np.int64)), columns.pop("seq_lengths", None)
    for name, values in columns.items():
        if len(values) != len(ids):
            raise DataError(f"'{name}' has {len(values):,} values for {len(ids):,} tokens")
    trained, is_start = _trained(ids, columns), np.zeros(len(ids), bool)
    if lengths is not None:
        if lengths.sum() != len(ids) or (lengths <= 0).any():
            raise DataError(f"'seq_lengths' should be positive, and add up to the {len(ids):,} tokens")
        is_start[lengths.cumsum()[:-1]] = True
    # An attention mask may number the documents of a packed row.
    attended = columns.get("attention_mask", np.ones(len(ids), np.int64))
    kept = np.flatnonzero(attended)
    ids, trained, is_start = ids[kept], trained[kept], is_start[kept]
    is_start[1:] |= np.diff(attended[kept]) != 0
    if "position_ids" in columns:
        is_start[1:] |= np.diff(columns["position_ids"][kept]) != 1
    if len(foreign := ids[(ids < 0) | (ids >= vocabulary)]):
        raise DataError(
            f"'input_ids' holds {foreign[0]}, but the model's tokenizer has the ids 0 to {vocabulary - 1}; "
            "tokenize the data with that tokenizer"
        )
    whole = Example(ids.astype(np.int32), trained)
    return [whole.piece(*edges) for edges in pairwise([0, *(np.flatnonzero(is_start[1:]) + 1), len(ids)])]


def _trained(ids: np.ndarray, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    trained = np.ones(len(ids), bool)
    if (labels := columns.get("labels")) is not None:
        trained = labels != _IGNORED
        if len(other := np.flatnonzero(trained & (labels != ids))):
            raise DataError(
                f"label {other[0] + 1} is {labels[other[0]]}, and its token is {ids[other[0]]}; each of 'labels' "
                f"should be its own token or {_IGNORED}, as transformers takes them, and not shifted"
            )
    for name in filter(columns.__contains__, TOKEN_MASKS):
        if not np.isin(columns[name], (0, 1)).all():
            raise DataError(f"'{name}' should hold only 0 and 1")
        trained &= columns[name] == 1
    return trained


def _numbers(value: Any, name: str) -> np.ndarray:
    """Reads a list of whole numbers. Tables save them as floats or as text too, and a mask as true and false."""
    items, allowed = decoded(value), {int, float, Number, str} | (set() if name in ("input_ids", "labels") else {bool})
    if isinstance(items, list) and allowed.issuperset(map(type, items)):
        with suppress(ValueError, OverflowError):
            numbers = np.fromiter(map(float, items), float, len(items))
            if (numbers == np.rint(numbers)).all() and (abs(numbers) < 2**53).all():
                return numbers.astype(np.int64)
    raise DataError(f"'{name}' should be a list of whole numbers, not {brief(value)}")
