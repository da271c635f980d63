"""Keeps tokens on disk, in a file without a name: it goes with the job's last process.

Examples are read as they are asked for, not mapped, so a rank's resident memory does not grow as an epoch goes on.
"""

import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from phalanx.errors import DataError
from phalanx.finetune.data.tokens import Example
from phalanx.runtime.mounts import file_system_of

TOKEN_BYTES = 5  # an id, and whether it is trained
# `extra` counts the bytes after the tokens, which hold an example's `starts` and `attachment` if it has either.
# `change` is what the example does to a running CRC-32, beyond what as many zeros do.
ENTRY = np.dtype([("at", "i8"), ("length", "i4"), ("extra", "u4"), ("change", "u4")])
_BUFFER = 1 << 20
_LARGE = 100_000_000  # bytes that are worth a warning if they are memory


class TokenStore:
    """A file in the temporary folder. One process appends. Others that have opened the same file read."""

    def __init__(self, descriptor: int, say: Callable[[str], None]) -> None:
        self._descriptor, self._size, self._unwritten = descriptor, 0, bytearray()
        self._say = say
        weakref.finalize(self, os.close, descriptor)

    def add(self, example: Example) -> bytes:
        """Appends an example, and returns its `ENTRY`."""
        extra = b""
        if example.starts or example.attachment:
            extra = np.array([len(example.starts), *example.starts], np.int32).tobytes() + example.attachment
        data = example.ids.tobytes() + example.trained.tobytes() + extra
        change = zlib.crc32(data) ^ zlib.crc32(bytes(len(data)))
        return np.array((self._append(data), len(example), len(extra), change), ENTRY).tobytes()

    def add_index(self, entries: np.ndarray) -> tuple[int, int]:
        """Appends an index, and returns what `examples` needs. All that was added can be read afterwards."""
        at = self._append(entries.tobytes())
        self._flush()
        return at, len(entries)

    @property
    def size(self) -> int:
        return self._size

    def chunks(self) -> Iterator[bytes]:
        """Yields all that can be read, in the form that `load` takes."""
        for at in range(0, self._size, _BUFFER):
            yield os.pread(self._descriptor, _BUFFER, at)

    def load(self, chunks: Iterable[bytes]) -> None:
        """Replaces all that the store holds."""
        self._size, self._unwritten = 0, bytearray()
        with on_disk():
            os.ftruncate(self._descriptor, 0)
            os.lseek(self._descriptor, 0, os.SEEK_SET)
        for chunk in chunks:
            self._append(chunk)
        self._flush()

    def examples(self, at: int, count: int) -> "Examples":
        with open(self._descriptor, "rb", closefd=False) as file:
            return Examples(self, np.memmap(file, ENTRY, "r", at, count) if count else np.empty(0, ENTRY))

    def read(self, at: int, length: int, extra: int) -> Example:
        end = TOKEN_BYTES * length
        data = bytearray(os.pread(self._descriptor, end + extra, at))
        ids, trained = np.frombuffer(data, np.int32, length), np.frombuffer(data, bool, length, 4 * length)
        if not extra:
            return Example(ids, trained)
        [count] = np.frombuffer(data, np.int32, 1, end).tolist()
        starts = np.frombuffer(data, np.int32, 1 + count, end)[1:].tolist()
        return Example(ids, trained, tuple(starts), bytes(data[end + 4 * (1 + count) :]))

    def _append(self, data: bytes) -> int:
        at, self._size = self._size, self._size + len(data)
        self._unwritten += data
        if at < _LARGE <= self._size and file_system_of(tempfile.gettempdir()) in ("tmpfs", "ramfs"):
            self._say(  # now, since a kill may come next
                f"warning: the data's tokens take over {_LARGE / 1e6:g} MB of memory, because {tempfile.gettempdir()} "
                "is a tmpfs; set TMPDIR to a folder on a disk"
            )
        if len(self._unwritten) >= _BUFFER:
            self._flush()
        return at

    def _flush(self) -> None:
        with on_disk():
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]


class Examples(Sequence[Example]):
    def __init__(self, store: TokenStore, entries: np.ndarray) -> None:
        self._store, self._entries, self.lengths = store, entries, entries["length"]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self._store.read(*self._entries[index].item()[:3])

    def with_attachments(self) -> Iterator[Example]:
        examples = (self[index] for index in np.flatnonzero(self._entries["extra"]))
        return (example for example in examples if example.attachment)


def checksum(entries: np.ndarray, start: int) -> int:
    """Returns the CRC-32 of the examples in this order without reading them: a CRC is linear in its start and data."""
    for length, extra, change in zip(entries["length"], entries["extra"], entries["change"], strict=True):
        start = zlib.crc32(bytes(TOKEN_BYTES * int(length) + int(extra)), start) ^ int(change)
    return start


@contextmanager
def on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"the data's tokens cannot be kept in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}; "
            f"set TMPDIR to a folder on a disk with room for {TOKEN_BYTES} bytes a token"
        ) from None
