"""The tensors in a model's files.

Safetensors are read with plain reads, some rows at a time. Mapped pages would count as resident memory, and
Linux refuses the library's writable mapping of a file that is larger than memory.
"""

import json
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.checkpoint.safetensors_writer import RUN_BYTES, TYPE_NAMES
from phalanx.errors import ConfigError, failing_as
from phalanx.record import recorder
from phalanx.runtime.buffers import as_bytes

# In from_pretrained's order of preference.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
UNKNOWN_FORMAT = "in a format that cannot be read; use the unquantized model"

_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_MAPPED_BYTES = 64 << 20  # a pickled file is mapped anew after this much was read


def files_of(entry: Path) -> list[Path]:
    """The files that hold the tensors: the entry file itself, or the shards that it lists."""
    if not entry.name.endswith(".index.json"):
        return [entry]
    with failing_as(ConfigError, f"{entry} is not an index of shards"):
        return [entry.parent / name for name in sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))]


def stored_tensors(entry: Path) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    pickles = _Pickles()
    for path in files_of(entry):
        if not path.is_file():
            raise ConfigError(f"{path} is missing, and {entry.name} lists it")
        with failing_as(ConfigError, f"{path} cannot be read"):
            found = pickles.tensors(path) if path.suffix == ".bin" else safetensors_in(path)
        if repeated := sorted(found.keys() & tensors.keys()):
            raise ConfigError(f"{repeated[0]} is in {path} and in another shard too")
        tensors |= found
    return tensors


def metadata_in(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata()


def safetensors_in(path: Path) -> dict[str, LazyTensor]:
    with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header against the file's size
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    tensors = {}
    for key, entry in entries.items():
        if entry["dtype"] not in _TYPES:
            raise ConfigError(f"{path} is quantized ({key} is {entry['dtype']}), {UNKNOWN_FORMAT}")
        dtype, shape = _TYPES[entry["dtype"]], tuple(entry["shape"])
        tensors[key] = LazyTensor(
            dtype, shape, partial(_read, path, 8 + length + entry["data_offsets"][0], dtype, shape)
        )
    return tensors


def _read(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...], region: Slices) -> Tensor:
    if not shape:
        return _read(path, offset, dtype, (1,), ())[0]
    region = (*region, *[slice(None)] * (len(shape) - len(region)))
    ranges = [range(size)[part] for size, part in zip(shape, region, strict=True)]
    values = torch.empty([len(part) for part in ranges], dtype=dtype, device="cpu")
    if not values.numel():
        return values
    row, whole_rows = math.prod(shape[1:]) * dtype.itemsize, values.shape[1:] == shape[1:]
    with path.open("rb") as file:
        file.seek(offset + ranges[0].start * row)
        for run in values.split(max(RUN_BYTES // row, 1)):
            rows = run if whole_rows else run.new_empty(len(run), *shape[1:])
            if file.readinto(as_bytes(rows).numpy().data) != rows.nbytes:
                raise OSError(f"{path} ended early")
            recorder.progress()
            if not whole_rows:
                run.copy_(rows[(slice(None), *region[1:])])
    return values


class _Pickles:
    """Files of `torch.save`, opened so that they can run no code."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._state: dict[str, Any] = {}
        self._touched = 0

    def tensors(self, path: Path) -> dict[str, LazyTensor]:
        if not zipfile.is_zipfile(path):
            raise ConfigError(
                f"{path} is damaged, or in a format from before torch 1.6 that cannot be read in parts; "
                "convert it once with from_pretrained() and save_pretrained()"
            )
        self._map(path)
        return {
            key: LazyTensor(t.dtype, tuple(t.shape), partial(self._read, path, key)) for key, t in self._state.items()
        }

    def _read(self, path: Path, key: str, region: Slices) -> Tensor:
        if path != self._path or self._touched > _MAPPED_BYTES:
            self._map(path)
        recorder.progress()
        self._touched += self._state[key][region[:1]].nbytes
        return self._state[key][region].detach().clone(memory_format=torch.contiguous_format)

    def _map(self, path: Path) -> None:
        self._state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        self._path, self._touched = path, 0
