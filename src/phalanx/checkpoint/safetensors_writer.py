"""Writes a safetensors file as a stream. The library's own writer needs every tensor in memory at once."""

import json
import math
import os
import zlib
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.runtime.buffers import bytes_to_read

RUN_BYTES = 8 << 20  # what is held at a time
_SYNC_BYTES = 256 << 20  # a single flush at the end could outlast the other ranks' patience

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Contents = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
Seal = dict[str, int]  # a file's size and CRC-32


def header(contents: Contents, metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, (dtype, shape) in contents.items():
        if dtype not in TYPE_NAMES:
            raise UsageError(f"safetensors cannot hold a tensor of {dtype} ({key})")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def file_bytes(tensor: Tensor) -> memoryview:
    return bytes_to_read(tensor).numpy().data


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> Generator[None, None, Seal]:
    """Writes the file, and yields after each piece. When it returns, the bytes are on the disk."""
    size = synced = checksum = 0
    try:
        with path.open("wb") as file:
            for piece in pieces:
                size, checksum = size + file.write(piece), zlib.crc32(piece, checksum)
                if size - synced > _SYNC_BYTES:
                    os.fsync(file.fileno())
                    synced = size
                yield
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    return {"bytes": size, "crc32": checksum}


def size_and_checksum(path: Path) -> Generator[None, None, Seal]:
    size = checksum = 0
    with path.open("rb") as file:
        while piece := file.read(RUN_BYTES):
            size, checksum = size + len(piece), zlib.crc32(piece, checksum)
            yield
    return {"bytes": size, "crc32": checksum}


def sync(path: Path) -> None:
    """Makes a file's bytes, or the names in a folder, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
