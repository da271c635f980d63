"""Converts between a weight and its *packed* form: one flat tensor of bytes, with its codes and its scales.

A weight is a grid of rows, each a sequence of blocks. bitsandbytes lets blocks run on across the end of a row, so a
weight whose rows they do not divide is one long row.

Invariant: a weight is always quantized whole. Tensor parallelism then keeps a window on the grid, so the values do not
depend on the layout.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.model.quantization import formats
from phalanx.model.quantization.formats import BITSANDBYTES_KINDS, SCALES_IN_A_GROUP, Kind
from phalanx.record import recorder

Run = tuple[int, int]  # a start and a length
Reader = Callable[[tuple[slice, ...]], Tensor]  # returns a slice of a weight's leading dimensions

_ALIGNMENT = 16  # bytes
_ENCODED_AT_ONCE = 1 << 22  # weights
_GRID_FIELDS = ("codes", "scales")


@dataclass(frozen=True)
class BlockCodec:
    kind: Kind
    shape: tuple[int, ...]  # of the whole weight
    block: int  # the weights that share a scale
    nested: bool = False  # whether the scales are quantized too
    transposed: bool = False  # whether blocks run along the last dimension but one
    dim: int = 0
    runs: tuple[Run, ...] = ()  # of `dim`, that a window shows; none for the whole weight

    def window(self, dim: int, runs: Sequence[Run]) -> "BlockCodec":
        """Returns the codec of some runs of one dimension, which stores only the blocks that they touch."""
        return replace(self, dim=dim, runs=tuple(runs))

    @property
    def nbytes(self) -> int:
        return self._layout[1]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def has_rows(self) -> bool:
        """Whether each row begins with a block of its own."""
        return self.kind not in BITSANDBYTES_KINDS or self.stored_shape[-1] % self.block == 0

    def fields(self, packed: Tensor) -> dict[str, Tensor]:
        """Returns views of the codes and the scales, and of the three further parts of double quantization."""
        places = self._layout[0].items()
        return {name: packed[start:end].view(dtype).view(shape) for name, (start, end, dtype, shape) in places}

    def blank(self, device: torch.device) -> Tensor:
        return torch.zeros(self.nbytes, dtype=torch.uint8, device=device)

    def pack(self, fields: Mapping[str, Tensor]) -> Tensor:
        """Packs a whole weight's fields, which may have any shape. The last block's codes may be cut short."""
        packed = self.blank(fields["codes"].device)
        for name, place in self.fields(packed).items():
            source = fields[name].flatten()[: place.numel()]
            place.view(-1)[: len(source) if name == "codes" else None] = source
        return packed

    def encode(self, read: Reader, device: torch.device) -> Tensor:
        """Quantizes a whole weight on `device`, a few million elements at a time."""
        packed = self.blank(device)
        fields = self.fields(packed)
        codes = fields["codes"].flatten(0, 1)
        scales = torch.empty(len(codes), device=device) if self.nested else fields["scales"].view(-1)
        done = 0
        for region in self._regions():
            values = read(region).detach().to(device)
            values = values.mT if self.transposed else values
            rows = values.reshape(-1, values.shape[-1]) if self.has_rows else values.reshape(1, -1)
            blocks = functional.pad(rows, (0, -rows.shape[1] % self.block)).reshape(-1, self.block)
            end = done + len(blocks)
            codes[done:end], scales[done:end] = formats.quantize_blocks(self.kind, blocks)
            done = end
            recorder.progress()
        for name, values in formats.quantize_scales(scales).items() if self.nested else ():
            fields[name].view(-1).copy_(values.flatten())
        return packed

    def decode(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the weight, or the window on it, as a new tensor."""
        return self.decode_fields(self.fields(packed), dtype)

    def decode_fields(self, fields: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        values = formats.dequantize_blocks(self.kind, fields["codes"], self.scales(fields), dtype)
        axis, kept = self._kept
        if not kept:
            values = values[:, : self._grid[1]].reshape(self.stored_shape)
        elif axis == 0:
            values = values[:, : self._grid[1]].unflatten(0, (-1, *self.stored_shape[1:-1]))
        else:
            starts = [sum(count for _, count in kept[:index]) * self.block for index in range(len(kept))]
            inside = [(at + start % self.block, length) for at, (start, length) in zip(starts, self.runs, strict=True)]
            values = _cut(values, 1, inside)
        values = values.mT if self.transposed else values
        return _cut(values, self.dim, self.runs) if self.runs and not kept else values

    def scales(self, fields: Mapping[str, Tensor]) -> Tensor:
        """Returns the scale of each stored block, with double quantization undone."""
        if not self.nested:
            return fields["scales"]
        axis, kept = self._kept
        codes = fields["scales"]
        if kept:  # a scale's group follows from its place in the whole grid
            codes = codes.new_zeros(self._blocks)
            _paste(fields["scales"], codes, axis, kept)
        scales = formats.dequantize_scales(codes, fields["group_scales"], fields["table"], fields["offset"])
        return _cut(scales, axis, kept) if kept else scales

    def cut(self, whole: Tensor) -> Tensor:
        """Returns the packed form of this window, from that of the whole weight."""
        axis, kept = self._kept
        if not kept:
            return whole
        fields = replace(self, runs=()).fields(whole)
        return self.pack(fields | {name: _cut(fields[name], axis, kept) for name in _GRID_FIELDS})

    def paste(self, packed: Tensor, whole: Tensor) -> None:
        """Writes this window into the packed form of the whole weight."""
        axis, kept = self._kept
        targets = replace(self, runs=()).fields(whole)
        for name, field in self.fields(packed).items():
            if kept and name in _GRID_FIELDS:
                _paste(field, targets[name], axis, kept)
            else:
                targets[name].copy_(field)

    def checksum(self, packed: Tensor) -> str:
        """Identifies a packed weight. It leaves out double-quantized scales, whose last bits vary with the CPU."""
        fields, checksum = self.fields(packed), 0
        for name in ("codes",) if self.nested else _GRID_FIELDS:
            for run in fields[name].view(-1).split(8 << 20):
                checksum = zlib.crc32(run.cpu().numpy().data, checksum)
        return f"{self.kind}:{checksum:08x}"

    @cached_property
    def _grid(self) -> tuple[int, int]:
        columns = self.stored_shape[-1] if self.has_rows else math.prod(self.shape)
        return math.prod(self.shape) // columns, columns

    @cached_property
    def _blocks(self) -> tuple[int, int]:
        return self._grid[0], -(-self._grid[1] // self.block)

    @cached_property
    def _kept(self) -> tuple[int, tuple[Run, ...]]:
        """An axis of the grid, and the runs of rows or blocks that are stored. With no runs, all of them are."""
        if self.runs and self.has_rows and len(self.shape) == 3 and self.dim == 0:  # some of a layer's experts
            rows = self.stored_shape[1]
            return 0, tuple((start * rows, length * rows) for start, length in self.runs)
        if not (self.runs and self.has_rows and len(self.shape) == 2):
            return 0, ()
        if self.dim == self.transposed:
            return 0, self.runs
        ends = ((start // self.block, -(-(start + length) // self.block)) for start, length in self.runs)
        return 1, tuple((first, end - first) for first, end in ends)

    @cached_property
    def _layout(self) -> tuple[dict[str, tuple[int, int, torch.dtype, tuple[int, ...]]], int]:
        """Each field's first byte, end, type and shape, and the number of all bytes."""
        (axis, kept), grid = self._kept, list(self._blocks)
        if kept:
            grid[axis] = sum(length for _, length in kept)
        kinds: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "codes": (torch.uint8, (*grid, self.block if self.kind == "fp8" else self.block // 2)),
            "scales": (torch.uint8 if self.nested or self.kind == "mxfp4" else torch.float32, tuple(grid)),
        }
        if self.nested:
            groups = -(-math.prod(self._blocks) // SCALES_IN_A_GROUP)
            sizes = {"group_scales": groups, "table": 256, "offset": 1}
            kinds |= {name: (torch.float32, (size,)) for name, size in sizes.items()}
        places, start = {}, 0
        for name, (dtype, shape) in kinds.items():
            end = start + math.prod(shape) * dtype.itemsize
            places[name] = start, end, dtype, shape
            start = end + -end % _ALIGNMENT
        return places, start

    def _regions(self) -> list[tuple[slice, ...]]:
        """Slices of the first dimension, each of which ends with a block."""
        if self.transposed and len(self.shape) == 2:
            return [(slice(0, self.shape[0]),)]
        row = math.prod(self.shape[1:])
        unit = 1 if self.has_rows else self.block // math.gcd(self.block, row)
        step = max(_ENCODED_AT_ONCE // (row * unit), 1) * unit
        return [(slice(start, min(start + step, self.shape[0])),) for start in range(0, self.shape[0], step)]


def _cut(tensor: Tensor, dim: int, runs: Sequence[Run]) -> Tensor:
    parts = [tensor.narrow(dim, *run) for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _paste(source: Tensor, target: Tensor, dim: int, runs: Sequence[Run]) -> None:
    for run, part in zip(runs, source.split([length for _, length in runs], dim), strict=True):
        target.narrow(dim, *run).copy_(part)
