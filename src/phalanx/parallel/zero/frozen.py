"""Keeps a frozen parameter's own values, where the compute type would round them.

The values decide, and not the parameter's type: a bf16 file that is read into an fp32 model needs no second copy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.runtime.device import HOST
from phalanx.runtime.storage import BufferStore, FlatBuffer, PendingFetch

_RUN_BYTES = 8 << 20


@dataclass
class _Copies:
    rounded: FlatBuffer  # what the model computes with
    store: BufferStore
    widest: torch.dtype
    exact: FlatBuffer | None = None  # off the GPU, in the narrowest type that holds the values; None if `rounded` does

    @property
    def best(self) -> FlatBuffer:
        return self.exact or self.rounded

    def make_room_for(self, values: Tensor) -> None:
        if _fits(values, self.best.dtype):
            return
        narrow = (dtype for dtype in (torch.float16, torch.bfloat16) if _fits(values, dtype))
        runs = list(self.best.runs(_RUN_BYTES))
        dtype = next((dtype for dtype in narrow if all(_fits(run.read(HOST), dtype) for _, run in runs)), self.widest)
        self.exact = self.store.allocate(self.rounded.numel, dtype)
        for start, run in runs:
            self.exact.part(start, run.numel).put(run.read(HOST).clone())


class FrozenMaster(FlatBuffer):
    """A frozen parameter's compute copy and its exact one. A write goes to both, and a read uses the exact one."""

    def __init__(self, copies: _Copies, start: int, numel: int) -> None:
        self._copies, self._start, self.numel = copies, start, numel

    @classmethod
    def beside(cls, rounded: FlatBuffer, store: BufferStore, widest: torch.dtype) -> "FrozenMaster":
        return cls(_Copies(rounded, store, widest), 0, rounded.numel)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._copies.best.dtype

    @property
    def widest(self) -> torch.dtype:
        return self._copies.widest

    def part(self, start: int, numel: int) -> "FrozenMaster":
        return FrozenMaster(self._copies, self._start + start, numel)

    def fetch(self, device: torch.device) -> PendingFetch:
        return self._within(self._copies.best).fetch(device)

    def blank(self, device: torch.device) -> Tensor:
        return torch.empty(self.numel, dtype=self.widest, device=device)

    def put(self, values: Tensor) -> None:
        copies, values = self._copies, values.detach()
        if not _holds(self.widest, values.dtype):
            values = values.to(self.widest)
        copies.make_room_for(values)
        if copies.exact:
            self._within(copies.exact).put(values)
        self._within(copies.rounded).put(values)

    def snapshot(self) -> Tensor:
        return self._within(self._copies.best).snapshot()

    def adopt_edits(self) -> None:
        """Takes over the elements that the script has changed in the compute copy. The others keep their bits."""
        for _, run in self.runs(_RUN_BYTES) if self._copies.exact else ():
            assert isinstance(run, FrozenMaster)
            exact, rounded = run.read(HOST), run._within(self._copies.rounded).read(HOST)
            if not (unchanged := exact.to(rounded.dtype) == rounded).all():
                run.put(torch.where(unchanged, exact, rounded))

    def _within(self, buffer: FlatBuffer) -> FlatBuffer:
        return buffer.part(self._start, self.numel)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return _holds(dtype, values.dtype) or torch.equal(values.to(dtype).to(values.dtype), values)
