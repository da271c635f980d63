"""Checksums of the values in a model's files. Ranks that have the very same files share the reading."""

import json
import zlib
from pathlib import Path

from phalanx.checkpoint.hf.locate import Source, entry_file
from phalanx.checkpoint.hf.weight_files import files_of, stored_tensors
from phalanx.checkpoint.lazy import LazyTensor
from phalanx.checkpoint.safetensors_writer import RUN_BYTES, file_bytes
from phalanx.distributed import Group, LocalWork, run_or_raise
from phalanx.distributed.consistency import first_different
from phalanx.distributed.world import node_identity
from phalanx.errors import ConfigError, some


def tensor_checksum(tensor: LazyTensor) -> int:
    """Returns a tensor's checksum, reading a few MiB at a time."""
    checksum = zlib.crc32(f"{tensor.dtype} {tensor.shape}".encode())
    if not tensor.shape:
        return zlib.crc32(file_bytes(tensor.read(())), checksum)
    if tensor.nbytes:
        rows = max(RUN_BYTES * tensor.shape[0] // tensor.nbytes, 1)
        for start in range(0, tensor.shape[0], rows):
            checksum = zlib.crc32(file_bytes(tensor.read((slice(start, start + rows),))), checksum)
    return checksum


def require_same_weights(source: Source, group: Group, call: str) -> None:
    """Raises if the ranks' weights differ. It reads nothing if all have the very same files. Collective."""
    if first_different(copies := run_or_raise(group, call, _identify(source))):
        _common_checksum(source, copies, group, call)


def weights_checksum(source: Source, group: Group, call: str) -> int:
    """Returns a checksum that does not depend on the files' format. Raises if the ranks' weights differ. Collective."""
    return _common_checksum(source, run_or_raise(group, call, _identify(source)), group, call)


def _common_checksum(source: Source, copies: list[str], group: Group, call: str) -> int:
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[group.rank]]
    shares = run_or_raise(group, call, _checksums(source, readers.index(group.rank), len(readers)))
    by_copy: dict[str, dict[str, int]] = {copy: {} for copy in copies}
    for copy, share in zip(copies, shares, strict=True):
        by_copy[copy] |= share
    first = by_copy[copies[0]]
    for copy, other in by_copy.items():
        if unlike := sorted(key for key in first | other if first.get(key) != other.get(key)):
            raise ConfigError(
                f"ranks 0 and {copies.index(copy)} have different versions of {source}: they differ in "
                f"{some(unlike)}; put the same files on every node"
            )
    return zlib.crc32(json.dumps(first, sort_keys=True).encode())


def _checksums(source: Source, reader: int, readers: int) -> LocalWork:
    stored, checksums = stored_tensors(entry_file(source)), {}
    for key in sorted(stored, key=lambda key: (stored[key].nbytes, key))[reader::readers]:
        checksums[key] = tensor_checksum(stored[key])
        yield
    return checksums


def _identify(source: Source) -> LocalWork:
    """Returns a value that is equal only for the very same files, which a shared file system may show to many nodes."""
    entry = entry_file(source)
    yield
    return str([_identity(path) for path in (entry, *files_of(entry)) if path.is_file()])


def _identity(path: Path) -> list[object]:
    status = path.stat()
    # No copy can be given its original's ctime, but times in whole seconds may be equal by chance.
    node = None if status.st_ctime_ns % 10**9 else (node_identity(), status.st_dev)
    return [node, status.st_ino, status.st_size, status.st_ctime_ns]
