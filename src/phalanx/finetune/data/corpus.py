"""Reads a job's data into training and validation examples, which stay on disk."""

import random
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.errors import DataError, counted
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.readers import Rows
from phalanx.finetune.data.store import ENTRY, Examples, TokenStore, checksum
from phalanx.record import recorder


class CorpusSummary(NamedTuple):
    """What is in a store. As JSON, it tells the ranks that did not write it."""

    format: str
    remarks: list[str]
    fingerprint: int  # of the tokens and their order; checkpoints hold it
    highest: int  # the highest token id
    longest: int  # the longest document's length
    longest_place: str
    train: tuple[int, int]  # where its index is
    validation: tuple[int, int]


@dataclass(frozen=True)
class Corpus:
    contents: CorpusSummary
    train: Examples
    validation: Examples


def open_corpus(store: TokenStore, contents: CorpusSummary) -> Corpus:
    return Corpus(contents, store.examples(*contents.train), store.examples(*contents.validation))


def write_corpus(
    store: TokenStore, splits: list[Rows], data: DataConfig, reader: ExampleReader, seed: int
) -> CorpusSummary:
    """Tokenizes the data into the store, splits off the validation samples and shuffles the others.

    `splits` are the rows of `data.split`, and then those of `data.validation` if that is a split.
    """
    highest, totals = 0, []
    index, ends = (
        bytearray(),
        array("q", [0]),
    )  # by sample, so that the pieces of one text stay on one side of the split
    for rows in splits:
        for _, pieces, _ in reader.fit(rows):
            for piece in pieces:
                index += store.add(piece)
                highest = max(highest, int(piece.ids.max()))
            if pieces:
                ends.append(len(index) // ENTRY.itemsize)
        reader.require_something()
        totals.append(reader.kept)
    with recorder.busy():
        held = held_out(data, totals, seed)
        order = np.flatnonzero(~held)
        if data.shuffle:
            random.Random(seed).shuffle(order.data)  # type: ignore[arg-type]
        entries = np.frombuffer(index, ENTRY)
        train = entries[_pieces_of(order, np.asarray(ends))]
        validation = entries[_pieces_of(np.flatnonzero(held), np.asarray(ends))]
        fingerprint = checksum(validation, checksum(train, len(validation)))
    remarks = reader.remarks(f"{held.sum():,} for validation")
    if isinstance(data.validation, str) and (seen := np.isin(_digests(validation), _digests(train)).sum()):
        remarks.append(
            f"warning: data.validation {data.validation} has samples that data.split {data.split} trains on "
            f"({seen:,} of {len(validation):,})"
        )
    longest = reader.longest
    indices = map(store.add_index, (train, validation))
    return CorpusSummary(reader.format, remarks, fingerprint, highest, longest, reader.longest_place, *indices)


def held_out(data: DataConfig, totals: list[int], seed: int) -> np.ndarray:
    """Returns a mask of the validation samples. `totals` counts the samples kept by the end of each split."""
    samples = totals[-1]
    held = np.zeros(samples, bool)
    if isinstance(data.validation, str):
        if totals[0] == samples:
            raise DataError(f"{data.path}: data.validation {data.validation} holds no sample to evaluate")
        held[totals[0] :] = True
        return held
    count = max(1, round(data.validation * samples)) if 0 < data.validation < 1 else int(data.validation)
    if count >= samples:
        raise DataError(
            f"{data.path}: data.validation {data.validation} leaves none of {counted(samples, 'sample')} to train on"
        )
    held[random.Random(seed).sample(range(samples), count)] = True
    return held


def _digests(entries: np.ndarray) -> np.ndarray:
    """Returns numbers that are equal for examples with the same tokens."""
    return entries["length"].astype(np.int64) << 32 | entries["change"]


def _pieces_of(samples: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the indices of the samples' pieces. Sample s has the pieces from `ends[s]` to `ends[s + 1]`."""
    counts = ends[samples + 1] - ends[samples]
    return np.repeat(ends[samples + 1] - counts.cumsum(), counts) + np.arange(counts.sum())
