"""Packs examples into rows, and rows into batches. Neither depends on the number of ranks."""

import bisect
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.finetune.tokens import Example

IGNORED = -100
Row = list[Example]


def pack(examples: Sequence[Example], length: int, keep_order: bool) -> list[Row]:
    """Each example goes whole into the fullest row with room for it; to keep the order, only into the newest."""
    rows: list[Row] = []
    open_rows: list[tuple[int, int]] = []  # (room, index), sorted
    for example in examples:
        at = bisect.bisect_left(open_rows, (len(example), 0))
        if at < len(open_rows):
            room, index = open_rows.pop(at)
        else:
            room, index = length, len(rows)
            rows.append([])
        if keep_order:
            open_rows.clear()
        rows[index].append(example)
        if room - len(example) >= 2:  # the shortest example
            bisect.insort(open_rows, (room - len(example), index))
    return rows


def collate(rows: Sequence[Row], packed: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's inputs, and the target: `labels[r, i]` is the token that position i predicts, `lengths[r]` the
    row's tokens.

    Padding is on the right, where a causal model cannot see it, so it needs neither a mask nor a pad token. A mask
    must not be passed: transformers isolates documents by their restarting positions only when there is none.
    """
    lengths = [sum(map(len, row)) for row in rows]
    shape = (len(rows), max(lengths, default=0))
    ids, positions = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORED)
    for index, row in enumerate(rows):
        start = 0
        for example in row:
            stop = start + len(example)
            ids[index, start:stop] = torch.from_numpy(example.ids)
            positions[index, start:stop] = torch.arange(len(example))
            trained = torch.from_numpy(example.trained[1:])
            labels[index, start : stop - 1] = ids[index, start + 1 : stop].where(trained, IGNORED)
            start = stop
        positions[index, start:] = torch.arange(shape[1] - start)
    inputs = {"input_ids": ids, "position_ids": positions} if packed else {"input_ids": ids}
    return inputs, {"labels": labels, "lengths": torch.tensor(lengths, dtype=torch.long)}
