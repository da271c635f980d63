"""Scratch memory that is reused from step to step, and direct access to a tensor's memory.

Invariant: a buffer is lent again only when no tensor shares its storage, so a view that outlives its
expected use costs memory and never reads another borrower's data.
"""

import bisect

import torch
from torch import Tensor, UntypedStorage

from phalanx.runtime.torch_private import storage_use_count


class BufferPool:
    """Reuses scratch buffers on the CPU. On CUDA it keeps nothing, since torch's caching allocator is a better pool.

    That allocator reuses a freed buffer at once on the stream that took it. Whoever hands a buffer to another stream
    must hold it until the first has been ordered after that work.
    """

    def __init__(self, device: torch.device, *, pinned: bool = False) -> None:
        self._device, self._pinned = device, pinned
        self._storages: list[UntypedStorage] = []  # by size
        self._lent: set[int] = set()  # addresses, since the last trim

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Returns a flat tensor with arbitrary contents. Dropping it and all its views gives the memory back."""
        if self._device.type == "cuda":
            with torch.inference_mode(False):
                return torch.empty(numel, dtype=dtype, device=self._device)
        nbytes = numel * dtype.itemsize
        start = bisect.bisect_left(self._storages, nbytes, key=UntypedStorage.nbytes)
        end = bisect.bisect_right(self._storages, 2 * nbytes, key=UntypedStorage.nbytes)
        storage = next((s for s in self._storages[start:end] if _is_free(s)), None)
        if storage is None:
            self._drop_outgrown(nbytes)
            storage = torch.empty(
                nbytes, dtype=torch.uint8, device=self._device, pin_memory=self._pinned
            ).untyped_storage()
            bisect.insort(self._storages, storage, key=UntypedStorage.nbytes)
        self._lent.add(storage.data_ptr())
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)

    def trim(self, *, all_idle: bool = False) -> None:
        """Frees what nobody has needed since the last trim, or all that nobody holds."""
        needed = () if all_idle else self._lent
        self._storages = [s for s in self._storages if s.data_ptr() in needed or not _is_free(s)]
        self._lent.clear()

    def clear(self) -> None:
        self._storages.clear()

    def _drop_outgrown(self, nbytes: int) -> None:
        """Frees one idle buffer whose borrowers a new one of `nbytes` can serve."""
        for index, storage in enumerate(self._storages):
            if nbytes <= 2 * storage.nbytes() < 2 * nbytes and _is_free(storage):
                del self._storages[index]
                return


def is_shared(tensor: Tensor) -> bool:
    """Whether any other tensor views its memory."""
    return count_views(tensor) > 1


def count_views(tensor: Tensor) -> int:
    """Counts the tensors that have its memory, itself included."""
    return storage_use_count(tensor.untyped_storage()._cdata) - 1


def as_bytes(tensor: Tensor) -> Tensor:
    """Views a contiguous tensor's memory as bytes. It is never a copy, so it can be written to."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


def bytes_to_read(tensor: Tensor) -> Tensor:
    """Returns any dense tensor's values in order, as bytes: a copy if its memory holds them otherwise."""
    return as_bytes(tensor.data.resolve_conj().resolve_neg().contiguous())


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Writes in place, so that views follow. A tensor that is expanded, or does not fit, takes `value`'s memory."""
    is_alike = (tensor.dtype, tensor.layout) == (value.dtype, value.layout)
    if is_alike and tensor.layout not in (torch.strided, torch.sparse_coo):  # these ignore an assignment to `.data`
        with torch.no_grad():
            tensor.resize_as_sparse_(value).copy_(value)
    elif is_alike and tensor.layout == torch.strided and tensor.shape == value.shape and 0 not in tensor.stride():
        tensor.data.copy_(value)
    else:
        tensor.data = value


def _is_free(storage: UntypedStorage) -> bool:
    return storage_use_count(storage._cdata) == 1
