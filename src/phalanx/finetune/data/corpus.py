"""Reads a job's data into training and validation examples, which stay on disk."""

import random
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.errors import DataError
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader, counted
from phalanx.finetune.data.readers import Rows
from phalanx.finetune.data.store import ENTRY, Examples, TokenStore, checksum
from phalanx.record import recorder


class Contents(NamedTuple):
    """What is in a store. As JSON, it tells the ranks that did not write it."""

    format: str
    remarks: list[str]
    fingerprint: int  # of the tokens and their order; checkpoints hold it
    highest: int  # token
    longest: int  # example
    longest_place: str
    train: tuple[int, int]  # where its index is
    validation: tuple[int, int]


@dataclass(frozen=True)
class Corpus:
    contents: Contents
    train: Examples
    validation: Examples


def open_corpus(store: TokenStore, contents: Contents) -> Corpus:
    return Corpus(contents, store.examples(*contents.train), store.examples(*contents.validation))


def write_corpus(store: TokenStore, splits: list[Rows], data: DataConfig, reader: ExampleReader, seed: int) -> Contents:
    """`splits` are the rows of `data.split`, and then those of `data.validation` if that is a split."""
    highest, totals = 0, []
    index, ends = bytearray(), array("q", [0])  # by row, so that the pieces of one text stay on one side of the split
    for rows in splits:
        for _, pieces, _ in reader.fit(rows):
            for piece in pieces:
                index += store.add(piece)
                highest = max(highest, int(piece.ids.max()))
            ends.extend([len(index) // ENTRY.itemsize] * bool(pieces))
        reader.require_something()
        totals.append(reader.kept)
    with recorder.busy():
        held = held_out(data, totals, seed)
        order = np.flatnonzero(~held)
        if data.shuffle:
            random.Random(seed).shuffle(order.data)  # type: ignore[arg-type]
        entries = np.frombuffer(index, ENTRY)
        train, validation = (entries[_pieces_of(rows, np.asarray(ends))] for rows in (order, np.flatnonzero(held)))
        fingerprint = checksum(validation, checksum(train, len(validation)))
    remarks = reader.remarks(f"{held.sum():,} for validation")
    if isinstance(data.validation, str) and (seen := np.isin(_digests(validation), _digests(train)).sum()):
        remarks.append(
            f"warning: data.validation {data.validation} has rows that data.split {data.split} trains on "
            f"({seen:,} of {len(validation):,})"
        )
    longest = int(entries["length"].max())
    indices = map(store.add_index, (train, validation))
    return Contents(reader.format, remarks, fingerprint, highest, longest, reader.longest_place, *indices)


def held_out(data: DataConfig, totals: list[int], seed: int) -> np.ndarray:
    """For each row, whether it is for validation. `totals` are the rows that were kept by the end of each split."""
    held = np.zeros(rows := totals[-1], bool)
    if isinstance(data.validation, str):
        if totals[0] == rows:
            raise DataError(f"{data.path}: data.validation {data.validation} holds no row to evaluate")
        held[totals[0] :] = True
        return held
    count = max(1, round(data.validation * rows)) if 0 < data.validation < 1 else int(data.validation)
    if count >= rows:
        raise DataError(
            f"{data.path}: data.validation {data.validation} leaves none of {counted(rows, 'row')} to train on"
        )
    held[random.Random(seed).sample(range(rows), count)] = True
    return held


def _digests(entries: np.ndarray) -> np.ndarray:
    """Equal for examples with the same tokens."""
    return entries["length"].astype(np.int64) << 32 | entries["change"]


def _pieces_of(rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    counts = ends[rows + 1] - ends[rows]
    return np.repeat(ends[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())
