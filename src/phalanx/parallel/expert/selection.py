"""Copies each row to the places that it is routed to, and adds up what comes back from them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Selection:
    """The entries of a table `keys` [rows, slots] that are below `limit`, sorted by key and then by row.

    Their `count` is given, so that the host does not wait for it. No sum is atomic, so the results are repeatable.
    """

    def __init__(self, keys: Tensor, limit: int, count: int) -> None:
        self.entries = keys.flatten().argsort(stable=True)[:count]
        self.rows = self.entries // keys.shape[1]
        self.by_row = self.entries.argsort()
        per_row = (keys < limit).sum(1)
        self._starts = per_row.cumsum(0) - per_row

    def expand(self, values: Tensor) -> Tensor:
        """[rows, width] -> [entries, width]"""
        return values.index_select(0, self.rows)

    def collapse(self, values: Tensor) -> Tensor:
        """[entries, width] -> [rows, width]"""
        return _Collapse.apply(values, self)


class _Collapse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, selection: Selection) -> Tensor:
        ctx.selection = selection
        if not len(values):
            return values.new_zeros(len(selection._starts), values.shape[1])
        return functional.embedding_bag(selection.by_row, values.detach(), selection._starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.selection.expand(grads[0]), None
