"""Writes and reads the file that holds one rank's record. The manual's page on formats describes it.

It is lines of fixed width, each with a checksum and one JSON value. A line is written in place by one system call, so
it outlives its process, and one that is torn or missing costs nothing but itself.
"""

import json
import os
import weakref
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phalanx.errors import DataError

FORMAT = 1
MAGIC = b"phalanx record "
MOST_BYTES = 1 << 24  # of any format
_HEAD = 32
_FRAMING = 10  # a checksum, a space, and the line's end
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class Region:
    start: int
    width: int
    lines: int = 1

    @property
    def end(self) -> int:
        return self.start + self.width * self.lines

    def fits(self, value: Any) -> bool:
        return len(_encode(value)) <= self.width - _FRAMING


IDENTITY = Region(_HEAD, 992)
HEARTBEAT = Region(IDENTITY.end, 256)
ENDING = Region(HEARTBEAT.end, 8192)
STEPS = Region(ENDING.end, 128, 128)
EVENTS = Region(STEPS.end, 256, 2048)


class Ring:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """Creates the file, or raises OSError. Its space is reserved, so a disk that fills up later is recorded too."""
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        weakref.finalize(self, os.close, self._fd).atexit = False  # only once no thread can be writing
        os.write(self._fd, (b"%s%d" % (MAGIC, FORMAT)).ljust(_HEAD - 1) + b"\n")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._fd, 0, EVENTS.end)
        os.ftruncate(self._fd, EVENTS.end)
        self.write(IDENTITY, 0, identity)

    def write(self, region: Region, index: int, value: Any) -> None:
        """Writes one line, ignoring I/O errors. A list that is too long loses the middle of its last item, a text."""
        text = _encode(value).encode()
        while (excess := len(text) + _FRAMING - region.width) > 0 and _ends_in_long_text(value):
            value = [*value[:-1], _cut(value[-1], max((len(value[-1]) - excess) // 2 - 2, 3))]
            text = _encode(value).encode()
        line = (b"%08x %s" % (zlib.crc32(text), text)).ljust(region.width - 1)[: region.width - 1] + b"\n"
        try:  # noqa: SIM105
            os.pwrite(self._fd, line, region.start + index % region.lines * region.width)
        except OSError:
            pass

    def flush(self) -> None:
        """Makes the record visible to the other nodes of a network file system."""
        with suppress(OSError):
            os.fsync(self._fd)


def cut_alike(texts: Collection[str]) -> dict[str, str]:
    """Makes texts comparable. How much of one a line has lost depends on the digits in the rest of that line."""
    kept = [keep for text in texts if (keep := len(text) // 2 - 1) >= 3 and text == _cut(text, keep)]
    return {text: _cut(text, min(kept)) if kept else text for text in texts}


def _cut(text: str, keep: int) -> str:
    return f"{text[:keep]}...{text[-keep:]}"


def _ends_in_long_text(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[-1], str) and len(value[-1]) > 9


def read_file(path: Path) -> bytes:
    """Returns a record's bytes. Raises `DataError` if the file is no record of a known format."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise DataError(f"{path}: it is larger than {MOST_BYTES >> 20} MiB, which no record is")
    if len(data) < _HEAD and MAGIC.startswith(data[: len(MAGIC)]):
        raise DataError(f"{path}: it is {'cut short' if data else 'empty'}")
    if not data.startswith(MAGIC):
        raise DataError(f"{path}: it is not a Phalanx record")
    if (version := data[len(MAGIC) : _HEAD].strip()) != b"%d" % FORMAT:
        found = version.decode(errors="replace")
        raise DataError(f"{path}: it has format {found!r}, and this version of Phalanx reads format {FORMAT}")
    return data


def read_region(data: bytes, region: Region) -> list[Any]:
    """Returns the values of a region's intact lines, in the file's order."""
    whole = []
    for start in range(region.start, min(region.end, len(data)), region.width):
        text = data[start + 9 : start + region.width].rstrip()
        if data[start : start + 8] == b"%08x" % zlib.crc32(text) and text:
            whole.append(text)
    return json.loads(b"[%s]" % b",".join(whole))
