"""Reads a job's data into training and validation examples, which stay on disk."""

import random
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.errors import DataError, counted, escaped
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.readers import Rows
from phalanx.finetune.data.store import ENTRY, Examples, TokenStore, checksum
from phalanx.finetune.data.workers import default_workers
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
    has_reasoning: bool


@dataclass(frozen=True)
class Corpus:
    contents: CorpusSummary
    train: Examples
    validation: Examples


def open_corpus(store: TokenStore, contents: CorpusSummary) -> Corpus:
    return Corpus(contents, store.examples(*contents.train), store.examples(*contents.validation))


class SampleIndex:
    """The index of the samples that one reader has put into a store. A sample's pieces stay together."""

    def __init__(self, store: TokenStore, splits: list[Rows], reader: ExampleReader) -> None:
        index, ends = bytearray(), array("q", [0])
        self.reader, self.highest = reader, 0
        self.totals: list[int] = []  # the samples kept by the end of each split
        for rows in splits:
            for _, pieces, _ in reader.fit(rows, reader.data.num_proc or default_workers()):
                for piece in pieces:
                    index += store.add(piece)
                    self.highest = max(self.highest, int(piece.ids.max()))
                if pieces:
                    ends.append(len(index) // ENTRY.itemsize)
            reader.require_something()
            self.totals.append(reader.kept)
        self._entries, self._ends = np.frombuffer(index, ENTRY), np.asarray(ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def tokens(self) -> np.ndarray:
        """The number of tokens in each sample."""
        return np.add.reduceat(self._entries["length"], self._ends[:-1], dtype=np.int64)

    def entries(self, samples: np.ndarray) -> np.ndarray:
        """Returns the index of these samples' pieces."""
        return self._entries[_pieces_of(samples, self._ends)]


def write_corpus(
    store: TokenStore, splits: list[Rows], data: DataConfig, reader: ExampleReader, seed: int
) -> CorpusSummary:
    """Tokenizes one source into the store, splits off the validation samples and shuffles the others.

    `splits` are the rows of `data.split`, and then those of the validation split or file, if there is one.
    """
    samples = SampleIndex(store, splits, reader)
    with recorder.busy():
        held = held_out(data, samples.totals, seed)
        order = np.flatnonzero(~held)
        if data.shuffle:
            random.Random(seed).shuffle(order.data)  # type: ignore[arg-type]
        train, validation = samples.entries(order), samples.entries(np.flatnonzero(held))
    return summarize(store, data, [samples], (train, validation), reader.remarks(f"{held.sum():,} for validation"))


def summarize(
    store: TokenStore,
    data: DataConfig,
    read: list[SampleIndex],
    indices: tuple[np.ndarray, np.ndarray],
    remarks: list[str],
) -> CorpusSummary:
    """Completes the store with the indices of the training and the validation examples."""
    train, validation = indices
    with recorder.busy():
        fingerprint = checksum(validation, checksum(train, len(validation)))
        if (named := _named_validation(data)) and (seen := np.isin(_digests(validation), _digests(train)).sum()):
            trains = "data.sources train" if data.sources else f"data.split {data.split} trains"
            remarks = [
                *remarks,
                escaped(f"warning: {named} has samples that {trains} on ({seen:,} of {len(validation):,})"),
            ]
    formats = {samples.reader.format for samples in read}
    longest = max((samples.reader for samples in read), key=lambda reader: reader.longest)
    return CorpusSummary(
        format=formats.pop() if len(formats) == 1 else data.format,
        remarks=remarks,
        fingerprint=fingerprint,
        highest=max(samples.highest for samples in read),
        longest=longest.longest,
        longest_place=escaped(longest.longest_place.removeprefix(f"{data.name}, ")),
        train=store.add_index(train),
        validation=store.add_index(validation),
        has_reasoning=any(samples.reader.has_reasoning for samples in read),
    )


def held_out(data: DataConfig, totals: list[int], seed: int) -> np.ndarray:
    """Returns a mask of the validation samples. `totals` counts the samples kept by the end of each split."""
    samples = totals[-1]
    held = np.zeros(samples, bool)
    if named := _named_validation(data):
        if totals[0] == samples:
            raise DataError(f"{data.name}: {named} holds no sample to evaluate")
        held[totals[0] :] = True
        return held
    wanted = float(data.validation)
    count = max(1, round(wanted * samples)) if 0 < wanted < 1 else int(wanted)
    if count >= samples:
        raise DataError(
            f"{data.name}: data.validation {data.validation} leaves none of {counted(samples, 'sample')} to train on"
        )
    held[random.Random(seed).sample(range(samples), count)] = True
    return held


def _named_validation(data: DataConfig) -> str | None:
    """Returns the key and value that name the validation samples, unless they are drawn from the training samples."""
    if data.validation_file:
        return f"data.validation_file {data.validation_file}"
    return f"data.validation {data.validation}" if isinstance(data.validation, str) else None


def _digests(entries: np.ndarray) -> np.ndarray:
    """Returns numbers that are equal for examples with the same tokens."""
    return entries["length"].astype(np.int64) << 32 | entries["change"]


def _pieces_of(samples: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the indices of the samples' pieces. Sample s has the pieces from `ends[s]` to `ends[s + 1]`."""
    counts = ends[samples + 1] - ends[samples]
    return np.repeat(ends[samples + 1] - counts.cumsum(), counts) + np.arange(counts.sum())
