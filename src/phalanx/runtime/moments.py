"""Adam's two moments in bf16 or int8. The kernels in `native/adam.h` and `optim/cuda_kernel.py` follow this module.

An update rounds stochastically, so a change far below the spacing of the stored values still counts on average. The
random bits are a hash of a counter, so they repeat from run to run and need no state.

In int8, each moment takes one byte, and each block of 64 elements has one int32 of scales.

- The *square* (`exp_avg_sq`) is a float with 3 to 7 bits of mantissa: as many as let 255 consecutive such floats span
  the block. Its code counts from the lowest of them. Code 0 is exactly zero, and a square more than 2^31 below the
  block's largest rounds up, so that no step grows by rounding.
- The *mean* (`exp_avg`) is divided by a power of two near the root of its own square, which makes it about the size
  of its step. That ratio is a multiple, from -127 to 127, of a power of two that the block shares. So an element with
  small gradients keeps its precision beside one with large gradients.

Invariant: every int8 moment is exact in bf16, and encoding decoded moments in the same blocks changes no value.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.runtime.storage import BufferStore, FlatBuffer, PendingFetch

KEYS = ("exp_avg", "exp_avg_sq")  # in a shard's state
INT8_KEY = "int8 moments"  # in their place
FLOAT_FORMS = {"fp32": torch.float32, "bf16": torch.bfloat16}
BLOCK = 64

_NEAREST = 0x8000  # as noise, it rounds to nearest
_MAGNITUDE, _LARGEST_SQUARE, _LARGEST_RATIO = 0x7FFFFFFF, 0x7F000000, 163 << 23 | 0x7E0000  # the last is 127 * 2^30


def count_blocks(numel: int) -> int:
    return -(-numel // BLOCK)


def rounding_noise(counter: int, numel: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns 16 random bits for each element's mean, and 16 for its square. The hash is MurmurHash3's finalizer."""
    x = torch.arange(counter, counter + numel, device=device) & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    x = x ^ x >> 16
    return (x & 0xFFFF).int(), (x >> 16).int()


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    rounded = ((values.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()


def encode(mean: Tensor, square: Tensor, noise: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes of two flat fp32 moments, and their blocks' scales. Without `noise` it rounds to nearest."""
    mean_noise, square_noise = map(_in_blocks, noise) if noise else (_NEAREST, _NEAREST)
    bits = (_in_blocks(square).view(torch.int32) & _MAGNITUDE).clamp_(max=_LARGEST_SQUARE)
    is_zero, high = bits == 0, bits.amax(1, keepdim=True)
    low = torch.where(is_zero, high, bits).amin(1, keepdim=True)
    shift = torch.full_like(high, 16)  # the bits of an fp32 that are dropped
    for finer in range(16, 20):
        shift += (-(-high >> finer) - (low >> finer) > 254).int()
    base = torch.maximum(low >> shift, -(-high >> shift) - 254).clamp_(min=1)
    level = torch.maximum(bits + (square_noise << shift - 16) >> shift, base)
    square_codes = (level - base + 1).masked_fill_(is_zero, 0)

    ratio = (_in_blocks(mean) * _with_exponent(191 - (level >> 24 - shift))).view(torch.int32)
    size = (ratio & _MAGNITUDE).clamp_(max=_LARGEST_RATIO).masked_fill_(is_zero, 0)
    exponent = ((size.amax(1, keepdim=True) + 0x1FFFF >> 23) - 6).clamp_(min=97)  # the lowest at which 127 is enough
    fixed_point = ((size | ratio & ~_MAGNITUDE).view(torch.float32) * _with_exponent(270 - exponent)).int()
    mean_codes = fixed_point + mean_noise >> 16

    numel, scales = mean.numel(), base << 16 | shift - 16 << 8 | exponent
    return mean_codes.view(-1)[:numel].to(torch.int8), square_codes.view(-1)[:numel].to(torch.uint8), scales.view(-1)


def decode(mean_codes: Tensor, square_codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the two moments in fp32."""
    numel, scales, codes = mean_codes.numel(), scales[:, None], _in_blocks(square_codes.int())
    base, shift, exponent = scales >> 16, 16 + (scales >> 8 & 0xFF), scales & 0xFF
    bits = (codes + base - 1 << shift).masked_fill_(codes == 0, 0)
    mean = _in_blocks(mean_codes.float()) * _with_exponent(exponent) * _with_exponent((bits >> 24) + 63)
    return mean.view(-1)[:numel], bits.view(torch.float32).view(-1)[:numel]


@dataclass(frozen=True)
class Int8Moments:
    """The stored moments of a shard, or of a part of one."""

    means: FlatBuffer
    squares: FlatBuffer
    scales: FlatBuffer

    @classmethod
    def zeros(cls, store: BufferStore, numel: int) -> "Int8Moments":
        sizes = (numel, torch.int8), (numel, torch.uint8), (count_blocks(numel), torch.int32)
        return cls(*(store.allocate(*size) for size in sizes))

    def part(self, start: int, numel: int) -> list[FlatBuffer]:
        """Returns the three buffers of a part that starts a block."""
        assert start % BLOCK == 0
        scales = self.scales.part(start // BLOCK, count_blocks(numel))
        return [self.means.part(start, numel), self.squares.part(start, numel), scales]

    def fill(self, pieces: Iterable[Sequence[Tensor]]) -> Iterator[None]:
        """Stores consecutive pieces of the two moments, which may have any length. It yields after each."""
        start, waiting = 0, None
        for piece in pieces:
            both = torch.stack([moment.flatten().float() for moment in piece])
            both = both if waiting is None else torch.cat([waiting, both], 1)
            ready = both.shape[1]
            if start + ready < self.means.numel:
                ready -= ready % BLOCK
            if ready:
                for buffer, values in zip(
                    self.part(start, ready), encode(both[0, :ready], both[1, :ready]), strict=True
                ):
                    buffer.put(values)
            start, waiting = start + ready, both[:, ready:]
            yield

    def decoded(self) -> dict[str, FlatBuffer]:
        """Returns each moment as a buffer of bf16 that is decoded as it is read."""
        return {key: _Decoded(self, index, 0, self.means.numel) for index, key in enumerate(KEYS)}


class _Decoded(FlatBuffer):
    dtype = torch.bfloat16

    def __init__(self, moments: Int8Moments, index: int, start: int, numel: int) -> None:
        self._moments, self._index, self._start = moments, index, start
        self.numel, self.on_disk = numel, moments.means.on_disk

    def part(self, start: int, numel: int) -> "_Decoded":
        return _Decoded(self._moments, self._index, self._start + start, numel)

    def snapshot(self) -> Tensor:
        before = self._start % BLOCK
        buffers = self._moments.part(self._start - before, before + self.numel)
        return decode(*(buffer.snapshot() for buffer in buffers))[self._index][before:].to(self.dtype)

    def fetch(self, device: torch.device) -> PendingFetch:
        self._refuse()

    def blank(self, device: torch.device) -> Tensor:
        self._refuse()

    def put(self, values: Tensor) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise TypeError("decoded moments can only be saved")


def _in_blocks(flat: Tensor) -> Tensor:
    return functional.pad(flat, (0, -flat.numel() % BLOCK)).view(-1, BLOCK)


def _with_exponent(biased: Tensor) -> Tensor:
    """Returns 2 ** (biased - 127)."""
    return (biased << 23).view(torch.float32)
