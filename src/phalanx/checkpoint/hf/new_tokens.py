"""A model's files as they would be if its vocabulary had more tokens.

A new token's embedding starts as the mean of those of the tokens that its text was split into before. Its logit is then
the mean of theirs, so the model's predictions hardly move, and no two new tokens start alike.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.lazy import LazyTensor, Slices

Pieces = Mapping[int, Sequence[int]]  # for each new token, the old tokens that its text was split into


@dataclass(frozen=True)
class WithNewTokens(os.PathLike[str]):
    """A folder to give as `weights`, for a model whose embeddings have a row for each new token."""

    folder: Path
    pieces: Pieces

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def tables(self, model: Any, found: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Returns those of the files' tensors that have a row for each token, with the new tokens' rows in them."""
        return {
            name: extended(found[name], len(table), self.pieces)
            for name, table in vocabulary_tables(model).items()
            if name in found and len(table) in (found[name].shape[0], max(self.pieces) + 1)
        }


def vocabulary_tables(model: Any) -> dict[str, Tensor]:
    """Returns the parameters with a row for each token: the embeddings, including any per layer, and the head's."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = len(embedding.weight)
    return {
        f"{path}.{name}": parameter
        for path, module in model.named_modules(remove_duplicate=False)
        if module in (embedding, head) or (isinstance(module, nn.Embedding) and "token" in path.rpartition(".")[2])
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.dim() and len(parameter) == rows
    }


def extended(table: LazyTensor, rows: int, pieces: Pieces) -> LazyTensor:
    return LazyTensor(table.dtype, (rows, *table.shape[1:]), partial(_read, table, rows, pieces))


def _read(table: LazyTensor, rows: int, pieces: Pieces, region: Slices) -> Tensor:
    wanted, rest = range(rows)[region[0] if region else slice(None)], region[1:]
    stored = table.read((slice(wanted.start, wanted.stop), *rest))
    values = torch.cat([stored, stored.new_zeros(len(wanted) - len(stored), *stored.shape[1:])])
    for token in (token for token in pieces if token in wanted):
        # One row after another, since the order of a reduction may depend on the slice, and so on the layout.
        total: Any = sum(table.read((slice(piece, piece + 1), *rest))[0].float() for piece in pieces[token])
        values[token - wanted.start] = total / len(pieces[token])
    return values
