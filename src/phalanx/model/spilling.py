"""Builds a model that is too large for host memory, with the values that its constructor gives it.

Once a budget is used up, each new parameter moves to a file without a name, which is mapped into memory. The
constructor reads and writes it as usual, and the operating system keeps only what it has room for. An engine then takes
each rank's shard, and the file disappears with the last tensor that uses it.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from phalanx.errors import ClusterError

MEMORY_SHARE = 0.25  # of a node's free memory, for all its ranks
_FILE_BYTES = 1 << 30  # small tensors share a file, since each mapping keeps a descriptor open
_ALIGNMENT = mmap.ALLOCATIONGRANULARITY
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

_mappings: "weakref.WeakKeyDictionary[torch.UntypedStorage, mmap.mmap]" = weakref.WeakKeyDictionary()


class Spill:
    """Holds tensors in memory up to a budget, and the rest in files in `folder`."""

    def __init__(self, folder: str | None, local_ranks: int) -> None:
        self._folder = Path(folder or tempfile.gettempdir()).expanduser()
        self._budget = int(MEMORY_SHARE * _free_memory() / local_ranks)
        self._mapping: mmap.mmap | None = None
        self._used = 0  # of the mapping

    def copy(self, tensor: Tensor) -> Tensor:
        """Returns a copy on the CPU."""
        return tensor.detach().to("cpu", copy=True) if self._fits(tensor) else self._to_file(tensor)

    @contextmanager
    def new_parameters(self) -> Iterator[None]:
        """Spills the parameters that modules are given on the CPU inside the block."""

        def on_register(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
            is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
            if parameter is not None and is_plain and not is_spilled(parameter) and not self._fits(parameter):
                parameter.data = self._to_file(parameter)

        handle = register_module_parameter_registration_hook(on_register)
        try:
            yield
        finally:
            handle.remove()
            self._release_pages()

    def _fits(self, tensor: Tensor) -> bool:
        self._budget -= tensor.nbytes
        return self._budget >= 0 or not tensor.nbytes

    def _to_file(self, tensor: Tensor) -> Tensor:
        self._release_pages()
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if self._mapping is None or self._used + size > len(self._mapping):
            grown = 2 * len(self._mapping) if self._mapping is not None else 0
            self._mapping, self._used = self._new_mapping(max(size, min(grown, _FILE_BYTES))), 0
        raw = torch.frombuffer(self._mapping, dtype=torch.uint8, count=tensor.nbytes, offset=self._used)
        self._used += size
        _mappings[raw.untyped_storage()] = self._mapping
        return raw.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def _new_mapping(self, size: int) -> mmap.mmap:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # With the space reserved, a full disk is an error here, and not a bus error at some later write.
                getattr(os, "posix_fallocate", lambda fd, _, length: os.ftruncate(fd, length))(file.fileno(), 0, size)
                return mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise ClusterError(
                f"the model is too large for this rank's share of host memory, and {self._folder} cannot hold the rest "
                f"({error.strerror or error}); name a folder on a larger disk in zero.offload_dir or TMPDIR"
            ) from error

    def _release_pages(self) -> None:
        """Hands the pages back to the operating system. Their values stay in the files."""
        for mapping in set(_mappings.values()):
            mapping.madvise(mmap.MADV_DONTNEED)


def is_spilled(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage() in _mappings


def _free_memory() -> int:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.is_file() else "max"
    return (
        min(psutil.virtual_memory().available, int(limit)) if limit.isdecimal() else psutil.virtual_memory().available
    )
