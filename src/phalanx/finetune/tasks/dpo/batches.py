"""Collates pairs so that dimension 0, along which ranks and micro-batches split a batch, never separates one.

Packed, both documents of a pair lie in one sequence. Otherwise the tensors are [pairs, 2, width], and the loss has the
model flatten them. Beside the usual target, `answer_lengths` [sequences, most documents] counts each document's
labelled positions, with zeros as padding. `reference` has that shape too, or `digests` while the data is scored.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from phalanx.finetune.data.packing import Collated, PackedSequence, collate
from phalanx.finetune.tasks.dpo.sharing import OFFSETS
from phalanx.finetune.tasks.scores import ScoreTable, digest_of
from phalanx.model.router_loss import SWITCH


def collate_pairs(
    sequences: Sequence[PackedSequence], scores: ScoreTable, *, packed: bool, round_within: int | None
) -> Collated:
    """`round_within` is as for `collate`, and is the most tokens of one document."""
    by_sequence = [[document for pair in sequence for document in pair.documents] for sequence in sequences]
    documents = [document for some in by_sequence for document in some]
    if packed:
        inputs, target = collate(sequences, packed, round_within and 2 * round_within)
        # The padding may be longer than any document, and than the model's table of positions.
        inputs["position_ids"] %= max(map(len, documents), default=1)
    else:
        inputs, target = collate([[document] for document in documents], packed, round_within)
        inputs["input_ids"] = inputs["input_ids"].unflatten(0, (len(sequences), 2))
        target = {name: value.unflatten(0, (len(sequences), 2)) for name, value in target.items()}
    inputs[OFFSETS] = _copy_offsets(sequences, inputs["input_ids"].shape)

    counts = torch.tensor([len(some) for some in by_sequence], dtype=torch.long)
    is_document = torch.arange(max(map(len, by_sequence), default=0)) < counts[:, None]

    def padded(values: object, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(is_document, dtype=dtype).masked_scatter(is_document, torch.tensor(values, dtype=dtype))

    target["answer_lengths"] = padded([int(document.trained.sum()) for document in documents], torch.long)
    if scores.is_scoring:
        inputs[SWITCH] = False
        target["digests"] = padded([digest_of(document) for document in documents], torch.long)
    else:
        target["reference"] = padded(scores.look_up(documents), torch.float64)
    return inputs, target


def _copy_offsets(sequences: Sequence[PackedSequence], shape: torch.Size) -> Tensor:
    """Points each rejected document's prompt at the chosen one's, and the padding at the sequence's first token."""
    offsets = torch.arange(shape[1:].numel()).repeat(len(sequences), 1)
    for row, sequence in zip(offsets, sequences, strict=True):
        start = 0
        for chosen, rejected in (pair.documents for pair in sequence):
            distance = len(chosen) if len(shape) == 2 else shape[-1]
            common = min(len(chosen), len(rejected))
            shared = int(np.append(chosen.ids[:common] != rejected.ids[:common], True).argmax())
            row[start : start + len(chosen)] = 0
            start += distance
            row[start : start + len(rejected)] = 0
            row[start : start + shared] = distance
            start += len(rejected)
    return offsets.view(shape)


def meta_pairs(batch_size: int, length: int, *, packed: bool) -> Collated:
    """Returns sequences of one pair each, whose documents have `length` tokens."""
    ids = torch.zeros((batch_size, 2 * length) if packed else (batch_size, 2, length), dtype=torch.long, device="meta")
    inputs = {"input_ids": ids, "use_cache": False}
    if packed:
        inputs["position_ids"] = ids.clone()
    reference = torch.zeros(batch_size, 2, dtype=torch.float64, device="meta")
    lengths = torch.full((batch_size, 2), length, device="cpu")  # the loss reads their values
    return inputs, {"labels": ids.clone(), "answer_lengths": lengths, "reference": reference}
