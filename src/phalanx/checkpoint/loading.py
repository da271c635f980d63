"""Finds the newest whole checkpoint, and reads any slice of its tensors, however they were sharded."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.checkpoint.catalog import INDEX, DamageError, checkpoints_in, is_checkpoint_name, rank_file, read_index
from phalanx.checkpoint.hf.weight_files import metadata_in, safetensors_in
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.checkpoint.safetensors_writer import size_and_checksum
from phalanx.checkpoint.tree import decode
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.mesh import Mesh
from phalanx.errors import ClusterError, UsageError

CALL = "engine.load()"


class _Piece(NamedTuple):
    """A slice of a whole tensor, and where it begins in the tensor that a rank stored."""

    rank: int
    offsets: tuple[int, ...]
    sizes: list[int]
    in_file: list[int]


class Checkpoint:
    def __init__(self, path: Path, rank: int) -> None:
        self.path, self.index, self._rank = path, read_index(path), rank
        self.ranks = len(self.index["files"])
        self.from_base: dict[str, Callable[[Slices], Tensor]] = {}  # by key: how to read weights that it leaves out
        self._tensors: dict[int, dict[str, LazyTensor]] = {}
        self._regions: dict[int, dict[str, list[Any]]] = {}  # by rank and key: a shard's place

    def shared(self, name: str) -> Any:
        """Reads a value of the whole job."""
        return decode(self.index["state"][name], lambda key: self._file(0)[key].read(()))

    @property
    def base(self) -> dict[str, Any]:
        """What identifies the weights that it leaves out. Format 1 leaves out none."""
        return {"fingerprints": {}, "quantized": {}, "source": None} | self.index.get("base", {})

    def own(self, rank: int) -> dict[str, Any]:
        """Reads the values of one rank."""
        tree = json.loads(metadata_in(self.path / rank_file(rank))["own"])
        return {name: decode(node, lambda key: self._file(rank)[key].read(())) for name, node in tree.items()}

    def read(self, key: str, shape: Sequence[int], region: Sequence[slice], dtype: torch.dtype) -> Tensor:
        """Reads a slice of the tensor of this `shape`. At an unchanged layout it opens no other rank's file."""
        if key in self.from_base:
            return self.from_base[key](tuple(region)).to(dtype)
        from torch.distributed.checkpoint import ChunkStorageMetadata as Chunk
        from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        wanted = Chunk(torch.Size(part.start for part in region), torch.Size(part.stop - part.start for part in region))
        values = torch.empty(wanted.sizes, dtype=dtype)
        for ranks in ([self._rank % self.ranks], range(self.ranks)):
            holders = {piece.offsets: piece for rank in ranks for piece in self._pieces(rank, key)}
            chunks = [Chunk(torch.Size(piece.offsets), torch.Size(piece.sizes)) for piece in holders.values()]
            stored = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), chunks)
            items = create_read_items_for_chunk_list(key, stored, [wanted])
            if sum(math.prod(item.lengths) for item in items) == values.numel():
                break
        else:
            raise ClusterError(f"{self.path} holds only a part of {key}")
        for item in items:
            piece = holders[tuple(item.storage_index.offset or ())]
            in_file = _index([*map(add, item.storage_offsets, piece.in_file)], item.lengths)
            values[_index(item.dest_offsets, item.lengths)] = self._file(piece.rank)[key].read(in_file)
        return values

    def _pieces(self, rank: int, key: str) -> Iterator[_Piece]:
        if rank not in self._regions:
            self._regions[rank] = json.loads(metadata_in(self.path / rank_file(rank))["boxes"])
        if key not in self._regions[rank]:
            return
        offsets, sizes, *split = self._regions[rank][key]
        in_file = [0] * len(sizes)
        if not split:
            yield _Piece(rank, tuple(offsets), sizes, in_file)
        for dim, runs in split:
            for start, length in runs:
                yield _Piece(rank, tuple(_with(offsets, dim, start)), _with(sizes, dim, length), in_file)
                in_file = _with(in_file, dim, in_file[dim] + length)

    def _file(self, rank: int) -> dict[str, LazyTensor]:
        if rank not in self._tensors:
            self._tensors[rank] = safetensors_in(self.path / rank_file(rank))
        return self._tensors[rank]


def newest_whole(folder: Path, step: int | None, mesh: Mesh, damaged: set[Path]) -> Path | None:
    """Reads every byte of the checkpoint that it returns, and adds those that fail to `damaged`. Collective."""
    faults: list[str] = []
    for name in run_or_raise(mesh.host, CALL, _candidates(folder, step) if mesh.rank == 0 else None)[0]:
        path = folder / name
        by_rank = run_or_raise(mesh.host, CALL, find_damage(path, mesh.rank, mesh.host.size))
        if not (fault := next(filter(None, by_rank), None)):
            if faults:
                mesh.warn(f"{'; '.join(faults)}; loading {path} instead")
            return path
        faults.append(f"{path} is damaged: {fault}")
        damaged.add(path.resolve())
    if faults:
        raise ClusterError(f"no whole checkpoint was found: {'; '.join(faults)}")
    return None


def _candidates(folder: Path, step: int | None) -> LocalWork:
    yield
    if step is not None and not isinstance(step, Integral):
        raise UsageError(f"step should be None or a whole number, not {step!r}")
    if is_checkpoint_name(folder) and not folder.exists():  # `missing_ok` is for a first run, and not for a slip
        raise UsageError(f"there is no checkpoint {folder.name} in {folder.parent}")
    if (folder / INDEX).exists() or (folder / rank_file(0)).exists():  # the checkpoint itself was named
        if step is not None:
            raise UsageError(f"{folder} is one checkpoint; to choose a step, name the folder that holds it")
        return ["."]
    found = checkpoints_in(folder)
    names = [path.name for path, its_step in found if step in (None, its_step)]
    if found and not names:
        steps = ", ".join(map(str, sorted({its_step for _, its_step in found})))
        raise UsageError(f"{folder} has no checkpoint of step {step}, only of {steps}")
    return names


def find_damage(path: Path, rank: int = 0, size: int = 1) -> LocalWork:
    """Checks this rank's share of the files, and returns what is wrong with them, if anything."""
    if rank and not path.exists():
        raise ClusterError(f"it does not see {path}, which rank 0 does; all ranks must share that folder")
    try:
        for name, seal in list(read_index(path)["files"].items())[rank::size]:
            if (yield from size_and_checksum(path / name)) != seal:
                return f"{name} does not match its checksum"
    except DamageError as damage:
        return str(damage)
    return None


def _with(values: list[int], dim: int, value: int) -> list[int]:
    return [*values[:dim], value, *values[dim + 1 :]]


def _index(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))
