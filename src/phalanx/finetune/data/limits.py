"""Limits on one sample, so that any file is read in bounded memory and time. The manual states them."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, TextIO

from phalanx.errors import DataError

MAX_CHARACTERS = 32_000_000
MAX_DEPTH = 128
MAX_MESSAGES = 100_000
MAX_CALLS = 1000  # in one answer
MAX_BLANKS = 2_000_000  # consecutive; a spreadsheet may save all of its 1,048,576 rows

TOO_LARGE = f"the sample is larger than the limit of {MAX_CHARACTERS:,} characters; split it into several samples"
TOO_DEEP = f"lists and objects are nested more deeply than the limit of {MAX_DEPTH} levels; flatten the sample"
TOO_BLANK = f"over {MAX_BLANKS:,} consecutive lines, or {MAX_CHARACTERS:,} characters, are blank; remove them"


class FileFormatError(Exception):
    """A place in the file, and what is wrong there."""


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Yields the file's lines, and never reads more of one than a sample may hold."""
    blanks = blank_characters = 0
    for number in itertools.count(1):
        if not (line := file.readline(MAX_CHARACTERS + 1)):
            return
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            raise FileFormatError(f"line {number}: {TOO_LARGE}")
        if line.isspace():
            blanks, blank_characters = blanks + 1, blank_characters + len(line)
            if blanks > MAX_BLANKS or blank_characters > MAX_CHARACTERS:
                raise FileFormatError(f"line {number}: {TOO_BLANK}")
        else:
            blanks = blank_characters = 0
        yield line


def require_within_limits(value: Any) -> None:
    """Refuses a value that is too large or too deep. It goes level by level, so it needs no recursion."""
    level, characters = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        if characters > MAX_CHARACTERS:
            raise DataError(TOO_LARGE)
        if not inner:
            return
        level = inner
    raise DataError(TOO_DEEP)


def size_of(value: Any) -> int:
    """Estimates the memory of a value that is within the limits, by its characters, bytes and items."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, Sized) else 1
