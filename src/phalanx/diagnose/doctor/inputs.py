"""Opens the doctor's inputs, detects their kind from their content, and enforces the size limits."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Literal

from phalanx.errors import DataError

MIB = 1 << 20
MOST_LOG, MOST_DUMP = 4096 * MIB, 128 * MIB
MOST_FILES = 100_000
MOST_RATIO, _FREELY_UNPACKED = 400, 64 * MIB  # gzip packs one byte over and over 1,000 to 1, and logs about 20 to 1
BLOCK = MIB // 4

Form = Literal["log", "dump", "empty", "other"]

_JSON_DUMP = re.compile(
    rb'\W{0,3}[\s\[]*\{\s*"(?s:.{0,4096}?)(?:entries|pg_config|pg_status|nccl_comm_state|profiling_name)"\s*:'
)
_CONTROL = bytes({*range(1, 32)} - {*b"\a\b\t\n\v\f\r\x1b"})
# In a folder these are a job's code, settings, data and weights, whatever they hold.
_NO_LOG = re.compile(
    r"\.(?:py|pyc|ipynb|sh|slurm|sbatch|md|rst|html|ya?ml|toml|cfg|ini|csv|tsv|jsonl|jinja|model|arrow|parquet|lock"
    r"|safetensors|bin|pth?|ckpt|distcp|record|stack)(?:\.gz)?$|^(?:merges|vocab|requirements)\.txt$|^\."
)


class UnreadableInputError(DataError):
    """The doctor cannot read this input."""


class InputStream:
    """A file or stream that is decompressed if need be, and read once in blocks."""

    def __init__(self, name: str, stream: BinaryIO, size: int = 0) -> None:
        self.name, self.is_cut, self._size = name, False, size
        blocks = iter(lambda: stream.read(BLOCK), b"")
        self._head = next(blocks, b"")
        if self._head.startswith(b"\x1f\x8b"):
            blocks = self._unpack(_BlockReader(chain([self._head], blocks)))
            self._head = next(blocks, b"")
        self._rest = blocks

    @property
    def form(self) -> Form:
        head = self._head[:65536].replace(b"\0", b"")
        if not head.strip() and len(self._head) < BLOCK:
            return "empty"
        if re.match(rb"\x80[\x02-\x05]", head) or _JSON_DUMP.match(head):
            return "dump"
        is_binary = len(head) - len(head.translate(None, _CONTROL)) > len(head) // 50
        return "other" if is_binary or self.name.endswith((".json", ".json.gz")) else "log"

    def blocks(self, most: int) -> Iterator[bytes]:
        read = 0
        for block in chain([self._head], self._rest):
            read += len(block)
            if max(read, self._size) > most:
                raise UnreadableInputError(f"{self.name} is over the limit of {most // MIB:,} MiB")
            yield block

    def _unpack(self, packed: "_BlockReader") -> Iterator[bytes]:
        file, block, unpacked = gzip.GzipFile(fileobj=packed), bytearray(), 0
        try:
            while piece := file.read1(BLOCK):
                block += piece
                unpacked += len(piece)
                if unpacked > max(_FREELY_UNPACKED, MOST_RATIO * packed.read_so_far):
                    raise UnreadableInputError(
                        f"{self.name} unpacks to over {MOST_RATIO} times its size, which is the limit"
                    )
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            if not unpacked:
                raise UnreadableInputError(f"{self.name} is a damaged gzip file: {error}") from error
            self.is_cut = True
        yield bytes(block)


class _BlockReader(io.RawIOBase):
    """Presents an iterator of blocks as a file, and counts the bytes that were read."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self.read_so_far = blocks, io.BytesIO(), 0

    def read(self, size: int = -1) -> bytes:
        if not (piece := self._block.read(size)):
            self._block = io.BytesIO(next(self._blocks, b""))
            piece = self._block.read(size)
        self.read_so_far += len(piece)
        return piece


@contextmanager
def opened(path: Path) -> Iterator[InputStream]:
    try:
        if str(path) == "-":
            yield InputStream("<stdin>", sys.stdin.buffer)
        else:
            with path.open("rb") as file:
                yield InputStream(str(path), file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise UnreadableInputError(f"{path}: {error.strerror or error}") from error


def files_in(folder: Path) -> list[Path]:
    """Returns the files under `folder` that may be logs or dumps."""
    found: list[Path] = []
    seen = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        seen += len(names) + 1
        if seen > MOST_FILES:
            raise UnreadableInputError(
                f"{folder} holds over {MOST_FILES:,} files, which is the limit; name the logs or dumps"
            )
        paths = (Path(parent, name) for name in names if name == "metrics.jsonl" or not _NO_LOG.search(name))
        found += sorted((path for path in paths if path.is_file()), key=_in_number_order)
    return found


def _in_number_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
