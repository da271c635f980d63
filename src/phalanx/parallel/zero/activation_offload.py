"""Activation offload: moves what autograd saves off the device, until backward nears it.

Saved-tensor hooks switch off autograd's check that a saved tensor is unchanged, so the check is made here.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.runtime.buffers import BufferPool
from phalanx.runtime.device import HOST
from phalanx.runtime.storage import BufferStore, DiskStore, FlatBuffer, MemoryBuffer, MemoryStore, PendingFetch

SMALLEST_BYTES = 1 << 16  # a smaller tensor stays
AHEAD = 2  # backward fetches this many tensors before it needs them, or only one that is large
LARGE_BYTES = 1 << 23


class SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._version, self._shape = tensor.detach(), tensor._version, tensor.shape

    def open(self) -> Tensor:
        if self._alias._version != self._version:
            raise UsageError(
                f"a tensor of shape {tuple(self._shape)} that backward needs was changed by an in-place operation"
            )
        return self._alias


class _Offloaded(SavedTensor):
    def __init__(self, tensor: Tensor, buffer: FlatBuffer, store: BufferStore, earlier: "_Offloaded | None") -> None:
        super().__init__(tensor)
        self._buffer, self._store, self._strides = buffer, store, tensor.stride()
        self._is_large = tensor.nbytes >= LARGE_BYTES
        self._earlier = weakref.ref(earlier) if earlier else lambda: None
        self._arrival: PendingFetch | None = None
        buffer.put(self._alias.as_strided([buffer.numel], [1]))
        self._alias.data = self._alias.new_empty(0)  # it lets go of the memory, and still counts versions

    def open(self) -> Tensor:
        device = super().open().device
        if self._is_large:  # the store still holds the source of its last copy
            self._store.end_outgoing()
        ahead: _Offloaded | None = self
        for _ in range(1 + AHEAD):
            if ahead:
                ahead._arrival = ahead._arrival or ahead._buffer.fetch(device)
                ahead = None if ahead._is_large and ahead is not self else ahead._earlier()
        assert self._arrival
        values = self._arrival()
        self._arrival = lambda: values
        return values.as_strided(self._shape, self._strides)


class ActivationOffloader:
    def __init__(self, store: BufferStore, device: torch.device, weights: Collection[Tensor]) -> None:
        self._store, self._device, self._pinned = store, device, BufferPool(HOST, pinned=True)
        self.spare(weights)
        self._live: weakref.WeakSet[_Offloaded] = weakref.WeakSet()
        self._free: defaultdict[tuple[int, torch.dtype], list[FlatBuffer]] = defaultdict(list)  # places in the file
        self._last: tuple[Tensor, int, _Offloaded] | None = None  # several layers often save the same input

    def spare(self, weights: Collection[Tensor]) -> None:
        """Exempts views of `weights`, since offloading them would free nothing."""
        self._weights = {tensor.untyped_storage().data_ptr() for tensor in weights}

    def save(self, tensor: Tensor) -> SavedTensor:
        if (
            tensor.device != self._device
            or not _is_movable(tensor)
            or tensor.untyped_storage().data_ptr() in self._weights
        ):
            return SavedTensor(tensor)
        last = self._last[0] if self._last and self._last[1] == tensor._version else None
        if self._last and last is not None and last.dtype == tensor.dtype and last.is_set_to(tensor):
            return self._last[2]
        moved = self._move(tensor, self._last[2] if self._last else None)
        self._live.add(moved)
        self._last = tensor.detach(), tensor._version, moved
        return moved

    def end_forward(self) -> None:
        self._last = None

    def _move(self, tensor: Tensor, earlier: _Offloaded | None) -> _Offloaded:
        if not self._live:
            self._pinned.trim()
            self._store.trim()
        if not isinstance(self._store, DiskStore):
            pinned = MemoryBuffer(self._pinned.take(tensor.numel(), tensor.dtype), self._store)
            return _Offloaded(tensor, pinned, self._store, earlier)
        if not self._live:
            self._store.rewind()
            self._free.clear()
        # One output that a script keeps can prevent every rewind, so places come in a few sizes and are reused.
        grain = 1 << max(tensor.numel().bit_length() - 4, 0)
        size = -(-tensor.numel() // grain) * grain, tensor.dtype
        free = self._free[size]
        place = free.pop() if free else self._store.allocate(*size)
        moved = _Offloaded(tensor, place.part(0, tensor.numel()), self._store, earlier)
        weakref.finalize(moved, free.append, place)
        return moved


def open_offloader(
    mesh: Mesh, folder: str | None, weights: Collection[Tensor], undo: ExitStack
) -> ActivationOffloader | None:
    """Offloads a GPU's activations to CPU memory, and a CPU's to disk."""
    store: BufferStore
    if mesh.device != HOST:
        store = MemoryStore(mesh.device, on_host=True)
    elif folder:
        store = DiskStore(HOST, folder)
    else:
        mesh.warn(
            "activation_offload has no effect: on the CPU it moves activations to zero.offload_dir, which is unset"
        )
        return None
    undo.callback(store.close)
    return ActivationOffloader(store, mesh.device, weights)


def _is_movable(tensor: Tensor) -> bool:
    """Whether a tensor is large, plain and dense, so that its memory and its strides restore it exactly."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        return False
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes >= max(SMALLEST_BYTES, 1) and tensor.detach().permute(by_stride).is_contiguous()
