"""Packs examples into sequences, and collates sequences into batches. Neither depends on the number of ranks."""

import bisect
import heapq
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.finetune.data.store import Examples
from phalanx.finetune.data.tokens import Example
from phalanx.record import recorder

IGNORED = -100
PackedSequence = list[Example]  # the examples of one sequence
Collated = tuple[dict[str, Any], dict[str, Tensor]]  # the model's inputs, and the loss's target


class PackedSequences(Sequence[PackedSequence]):
    """Sequence s holds the examples `order[ends[s] : ends[s + 1]]`, which are read when it is asked for."""

    def __init__(self, examples: Sequence[Example], order: Any, ends: Any, costs: np.ndarray | None = None) -> None:
        self._examples, self._order, self._ends = examples, order, ends
        self.costs = costs  # of each sequence's attention, which is what differs between full ones

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(sequence := range(len(self))[index], range):
            return [self[number] for number in sequence]
        return [self._examples[number] for number in self._order[self._ends[sequence] : self._ends[sequence + 1]]]


def leave_unpacked(examples: Sequence[Example]) -> PackedSequences:
    """Gives each example a sequence of its own."""
    return PackedSequences(examples, range(len(examples)), range(len(examples) + 1))


def pack(examples: Examples, length: int, keep_order: bool) -> PackedSequences:
    """Puts each example whole into the fullest sequence with room for it, or with `keep_order` only the newest."""
    lengths = examples.lengths
    shortest, count, sequence_of = int(lengths.min(initial=length)), 0, array("I")
    by_room: dict[int, list[int]] = {}  # heaps, so that the oldest of equally full sequences is taken
    rooms: list[int] = []  # their keys, sorted
    with recorder.busy():
        for size in map(int, lengths):
            if (at := bisect.bisect_left(rooms, size)) < len(rooms):
                room = rooms[at]
                sequence = heapq.heappop(by_room[room])
                if not by_room[room]:
                    del by_room[room], rooms[at]
            else:
                room, sequence, count = length, count, count + 1
            if keep_order:
                by_room, rooms = {}, []
            sequence_of.append(sequence)
            if (room := room - size) >= shortest:
                if room not in by_room:
                    bisect.insort(rooms, room)
                heapq.heappush(by_room.setdefault(room, []), sequence)
    order, ends = np.argsort(sequence_of, kind="stable"), np.append(0, np.bincount(sequence_of).cumsum())
    return PackedSequences(examples, order, ends, np.bincount(sequence_of, np.square(lengths, dtype=float)))


def collate(
    sequences: Sequence[PackedSequence], packed: bool, round_within: int | None = None, *, with_positions: bool = False
) -> Collated:
    """Returns the model's inputs and the target. `labels[s, i]` is the token that position i of sequence s predicts.

    Padding is on the right, where a causal model cannot see it, so it needs neither a mask nor a pad token.
    transformers isolates documents by their restarting positions only if it gets no mask and has no KV cache.
    The engine reads the documents' lengths from those positions while they are on the CPU.

    With `round_within`, the width is rounded up to one of a few sizes, but not beyond that length.
    `with_positions` gives position ids to sequences that are not packed, too.
    """
    lengths = [sum(map(len, sequence)) for sequence in sequences]
    width = max(lengths, default=0)
    shape = (len(sequences), width if round_within is None else max(min(_rounded(width), round_within), width))
    ids, positions = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORED)
    for index, sequence in enumerate(sequences):
        start = 0
        for example in (document for unit in sequence for document in unit.documents):
            stop = start + len(example)
            ids[index, start:stop] = torch.from_numpy(example.ids)
            positions[index, start:stop] = torch.arange(len(example))
            trained = torch.from_numpy(example.trained[1:])
            labels[index, start : stop - 1] = ids[index, start + 1 : stop].where(trained, IGNORED)
            start = stop
        positions[index, start:] = torch.arange(shape[1] - start) + (0 if packed else start)
    inputs = {"input_ids": ids, "use_cache": False}
    if packed or with_positions:
        inputs["position_ids"] = positions
    return inputs, {"labels": labels, "lengths": torch.tensor(lengths, dtype=torch.long)}


def _rounded(width: int) -> int:
    """Rounds up to a multiple of 64, of which there are at most eight from one power of two to the next."""
    step = max(64, 2 ** width.bit_length() // 16)
    return -(-width // step) * step
