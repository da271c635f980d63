"""Calls the tokenizer. It needs hundreds of bytes a token, so a long text goes through it in overlapping windows."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from phalanx.errors import DataError
from phalanx.record import recorder

WINDOW, OVERLAP, WIDEST = 1 << 18, 1 << 13, 1 << 22  # characters


class TokenizedText(NamedTuple):
    """Token ids, with the characters that each covers."""

    ids: np.ndarray
    starts: np.ndarray  # in the whole text
    stops: np.ndarray

    def part(self, which: slice) -> "TokenizedText":
        return TokenizedText(*(values[which] for values in self))


def tokenize(tokenizer: Any, texts: list[str]) -> Iterator[Iterator[TokenizedText]]:
    """Yields each text's tokens, in one or more parts."""
    short = _tokenize(tokenizer, [text for text in texts if len(text) <= WINDOW])
    for text in texts:
        yield iter([next(short)]) if len(text) <= WINDOW else _in_windows(tokenizer, text)


def _tokenize(tokenizer: Any, texts: list[str], offset: int = 0) -> Iterator[TokenizedText]:
    options = {"return_offsets_mapping": True, "return_attention_mask": False, "verbose": False}
    found = tokenizer(texts, add_special_tokens=False, **options)
    for ids, offsets in zip(found["input_ids"], found["offset_mapping"], strict=True):
        starts, stops = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(ids)).reshape(-1, 2).T + offset
        yield TokenizedText(np.array(ids, dtype=np.int32), starts, stops)


def _in_windows(tokenizer: Any, text: str) -> Iterator[TokenizedText]:
    """Joins two windows only where they give the same tokens far from both edges. Otherwise the first grows."""

    def read(start: int, size: int) -> TokenizedText:
        recorder.progress()
        return next(_tokenize(tokenizer, [text[start : start + size]], start))

    start, size, done = 0, WINDOW, 0  # `done` of this window's tokens were yielded with the window before it
    ours = read(start, size)
    while (end := start + size) < len(text):
        next_start = int(ours.starts[ours.starts <= end - OVERLAP].max(initial=start))
        theirs = read(next_start, WINDOW)
        middle = [end - OVERLAP * 3 // 4, end - OVERLAP // 4]
        in_ours, in_theirs = (slice(*np.searchsorted(tokens.starts, middle)) for tokens in (ours, theirs))
        if in_ours.start < in_ours.stop and all(map(np.array_equal, ours.part(in_ours), theirs.part(in_theirs))):
            yield ours.part(slice(done, in_ours.start))
            ours, start, size, done = theirs, next_start, WINDOW, in_theirs.start
        elif size < WIDEST:
            size *= 2
            ours = read(start, size)
        else:
            raise DataError(
                f"the tokenizer finds no break in {WIDEST:,} characters, which is the limit; split the sample"
            )
    yield ours.part(slice(done, None))
