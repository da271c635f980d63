"""Flat buffers that live on the device, in CPU memory or on disk, behind one way to read and write them.

A caller fetches a `FlatBuffer` to where the work is, and puts the result back. If it already is there, both are free.
Otherwise the values travel through pooled memory while the caller works on something else.

Invariant: a store moves data in the order asked, so a fetch sees every earlier put.
"""

import os
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from phalanx.errors import ClusterError
from phalanx.record import recorder
from phalanx.runtime.buffers import BufferPool
from phalanx.runtime.device import HOST, Copier, Copy, keep_for_current_stream, recasts_weights

PendingFetch = Callable[[], Tensor]  # waits for a fetch, and returns the flat tensor
_Moves = deque[tuple[Callable[[], object], Tensor]]

# A copy is waited for once this many bytes or copies have followed it, which bounds the buffers.
_IN_FLIGHT_BYTES, _IN_FLIGHT_MOVES = 64 << 20, 64


class FlatBuffer(ABC):
    numel: int
    dtype: torch.dtype
    on_disk = False

    @abstractmethod
    def part(self, start: int, numel: int) -> "FlatBuffer": ...

    @abstractmethod
    def fetch(self, device: torch.device) -> PendingFetch:
        """Starts to bring the values. What arrives may be the buffer's own memory."""

    @abstractmethod
    def blank(self, device: torch.device) -> Tensor:
        """Returns a flat tensor to fill and `put`, without the cost of fetching."""

    @abstractmethod
    def put(self, values: Tensor) -> None:
        """Stores values of any shape and type. The caller must not write to them afterwards."""

    @abstractmethod
    def snapshot(self) -> Tensor:
        """Returns a new copy on the CPU. Any thread may call it, once the store has settled."""

    @property
    def widest(self) -> torch.dtype:
        """The widest type that `put` stores without rounding."""
        return self.dtype

    def read(self, device: torch.device) -> Tensor:
        return self.fetch(device)()

    def runs(self, nbytes: int) -> Iterator[tuple[int, "FlatBuffer"]]:
        """Yields consecutive parts of at most `nbytes`, each with its start."""
        step = max(nbytes // self.dtype.itemsize, 1)
        return ((start, self.part(start, min(step, self.numel - start))) for start in range(0, self.numel, step))


class _Upload:
    """The arrival of a copy to the GPU. No stream waits for the copy until the values are needed, or given up."""

    def __init__(self, copy: Copy, target: Tensor) -> None:
        self._copy, self._target, self._is_ordered = copy, target, False

    def __call__(self) -> Tensor:
        stream = torch.cuda.current_stream(self._target.device)
        stream.wait_event(self._copy.event)
        keep_for_current_stream(self._target, self._copy.origin)
        self._is_ordered |= stream == self._copy.origin
        return self._target

    def __del__(self) -> None:
        if not self._is_ordered:
            with suppress(RuntimeError):  # after a CUDA error, which has been raised elsewhere
                self._copy.order()


class BufferStore(ABC):
    """One engine's memory on one tier: the device, the CPU or a disk."""

    recasts_weights = False

    def __init__(self, device: torch.device) -> None:
        """`device` is the engine's."""
        self._copier = Copier(device)
        self._pools = {place: BufferPool(place, pinned=place != device) for place in (device, HOST)}
        # The copies under way in each direction: how to wait, and the buffer in use. Neither waits for the other's.
        self._incoming: _Moves = deque()
        self._outgoing = self._incoming.copy()

    @abstractmethod
    def allocate(self, numel: int, dtype: torch.dtype, *, travels: bool = False) -> FlatBuffer:
        """Allocates zeros. Only what `travels` to or from the device in every step is worth pinning."""

    def buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._pools[device].take(numel, dtype)

    def hold(self, wait: Callable[[], object], buffer: Tensor, *, incoming: bool = False) -> None:
        """Keeps a buffer alive until its copy has ended. A large copy goes on beside the small ones that follow it."""
        moving = self._incoming if incoming else self._outgoing
        moving.append((wait, buffer))
        while len(moving) > _IN_FLIGHT_MOVES or (
            sum(held.nbytes for _, held in islice(moving, 1, None)) > _IN_FLIGHT_BYTES
        ):
            _end_oldest(moving)

    def end_outgoing(self) -> None:
        """Lets go of what was put. On a GPU the current stream waits for the copies, and the host does not."""
        while self._outgoing:
            _end_oldest(self._outgoing)

    def settle(self) -> None:
        for moving in (self._incoming, self._outgoing):
            while moving:
                _end_oldest(moving)
        self._copier.finish()

    def to_device(self, source: Tensor, target: Tensor, *, lent: bool) -> PendingFetch:
        """Starts a copy to the device. The host waits only if the source is `lent`, and so will soon be rewritten."""
        copy = self._copier.start(target, source)
        if lent:
            self.hold(copy.finish, source, incoming=True)
        return _Upload(copy, target)

    def to_host(self, source: Tensor, target: Tensor) -> PendingFetch:
        copy = self._copier.start(target, source)
        self.hold(copy.order, source)
        return partial(_after, copy.finish, target)

    def trim(self, *, all_idle: bool = False) -> None:
        for pool in self._pools.values():
            pool.trim(all_idle=all_idle)

    def close(self) -> None:
        self._copier.finish()  # or a copy could write to freed memory
        self._incoming.clear()
        self._outgoing.clear()
        for pool in self._pools.values():
            pool.clear()


class MemoryStore(BufferStore):
    def __init__(self, device: torch.device, *, on_host: bool = False) -> None:
        super().__init__(device)
        self.place, self._pinned = (HOST, device != HOST) if on_host else (device, False)
        self.recasts_weights = recasts_weights(self.place)

    def allocate(self, numel: int, dtype: torch.dtype, *, travels: bool = False) -> "MemoryBuffer":
        return MemoryBuffer(
            torch.zeros(numel, dtype=dtype, device=self.place, pin_memory=self._pinned and travels), self
        )


class MemoryBuffer(FlatBuffer):
    def __init__(self, tensor: Tensor, store: BufferStore) -> None:
        self.tensor, self._store = tensor, store
        self.numel, self.dtype = tensor.numel(), tensor.dtype

    def part(self, start: int, numel: int) -> "MemoryBuffer":
        return self if numel == self.numel else MemoryBuffer(self.tensor[start : start + numel], self._store)

    def fetch(self, device: torch.device) -> PendingFetch:
        if device == self.tensor.device:
            if device == HOST:
                self._store.settle()
            return lambda: self.tensor
        if device == HOST:
            return self._store.to_host(self.tensor, self.blank(device))
        return self._store.to_device(self.tensor, self.blank(device), lent=False)

    def blank(self, device: torch.device) -> Tensor:
        return self.read(device) if device == self.tensor.device else self._store.buffer(self.numel, self.dtype, device)

    def put(self, values: Tensor) -> None:
        if values.device == self.tensor.device:
            if values.data_ptr() != self.tensor.data_ptr():
                self.read(values.device).view(values.shape).copy_(values.detach())
        elif self.tensor.is_cpu:
            self._store.to_host(_flat(values, self.dtype), self.tensor)
        else:
            self._store.to_device(_flat(values, self.dtype), self.tensor, lent=True)()

    def snapshot(self) -> Tensor:
        return self.tensor.to(HOST, copy=True)


class DiskStore(BufferStore):
    """One file without a name, so that not even SIGKILL leaves it behind, and one thread that reads and writes it."""

    def __init__(self, device: torch.device, folder: str) -> None:
        super().__init__(device)
        self._folder, self._end, self._size = Path(folder).expanduser(), 0, 0
        with self._failing():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1, "phalanx-offload")
        self._failure: ClusterError | None = None

    def allocate(self, numel: int, dtype: torch.dtype, *, travels: bool = False) -> "DiskBuffer":
        buffer = DiskBuffer(self, self._end, numel, dtype)
        self._end += numel * dtype.itemsize
        if self._end > self._size:
            with self._failing():
                os.ftruncate(self._file.fileno(), self._end)
                if hasattr(os, "posix_fallocate"):  # a full disk shows now, and not in the middle of an update
                    os.posix_fallocate(self._file.fileno(), self._size, self._end - self._size)
            self._size = self._end
        return buffer

    def rewind(self) -> None:
        """Reuses the file's space. Buffers from now on start with arbitrary contents."""
        self._end = 0

    def submit(self, move: Callable[[], None]) -> Future[None]:
        return self._thread.submit(move)

    def transfer(self, tensor: Tensor, offset: int, *, write: bool) -> None:
        if self._failure:  # what follows a failed write would read old values
            raise self._failure
        rest = tensor.detach().view(torch.uint8).numpy().data
        with self._failing():
            while rest:
                if not (count := (os.pwritev if write else os.preadv)(self._file.fileno(), [rest], offset)):
                    raise OSError("the file ended early")
                rest, offset = rest[count:], offset + count
        recorder.progress()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._file.close()
        super().close()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            what = f"{self._end / 2**20:,.0f} MiB in zero.offload_dir {self._folder}"
            self._failure = ClusterError(f"cannot keep {what}: {error.strerror or error}")
            raise self._failure from error


class DiskBuffer(FlatBuffer):
    on_disk = True

    def __init__(self, store: DiskStore, offset: int, numel: int, dtype: torch.dtype) -> None:
        self._store, self._offset, self.numel, self.dtype = store, offset, numel, dtype

    def part(self, start: int, numel: int) -> "DiskBuffer":
        return DiskBuffer(self._store, self._offset + start * self.dtype.itemsize, numel, self.dtype)

    def fetch(self, device: torch.device) -> PendingFetch:
        store, staged = self._store, self.blank(HOST)
        reading = store.submit(lambda: store.transfer(staged, self._offset, write=False))

        def arrival() -> Tensor:
            reading.result()
            return staged if device == HOST else store.to_device(staged, self.blank(device), lent=True)()

        return arrival

    def blank(self, device: torch.device) -> Tensor:
        return self._store.buffer(self.numel, self.dtype, device)

    def put(self, values: Tensor) -> None:
        store, values = self._store, _flat(values, self.dtype)
        staged = values if values.is_cpu else self.blank(HOST)
        wait = None if values.is_cpu else store.to_host(values, staged)

        def write() -> None:
            if wait:
                wait()
            store.transfer(staged, self._offset, write=True)

        store.hold(store.submit(write).result, staged)

    def snapshot(self) -> Tensor:
        self._store.transfer(copy := torch.empty(self.numel, dtype=self.dtype), self._offset, write=False)
        return copy


class Stores:
    """Where an engine keeps what. On CPU ranks, offloading to `cpu` moves nothing."""

    def __init__(
        self, device: torch.device, optimizer: str, parameters: str, folder: str | None, moments: str = "fp32"
    ) -> None:
        self.moments = moments  # the form of Adam's
        self.device = MemoryStore(device)
        tiers: dict[str, BufferStore] = {"none": self.device}
        tiers["cpu"] = self.device if device == HOST else MemoryStore(device, on_host=True)
        if "disk" in (optimizer, parameters):
            assert folder is not None
            tiers["disk"] = DiskStore(device, folder)
        self.optimizer, self.parameters = tiers[optimizer], tiers[parameters]
        self.cold = tiers.get("disk", tiers["cpu"])  # for what no step reads
        self.update_device = device if optimizer == "none" else HOST
        self._all, self._has_stepped = set(tiers.values()), False

    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Returns scratch memory on the device. All-gathers, reductions and the update share one pool."""
        return self.optimizer.buffer(numel, dtype, self.device.place)

    def settle(self) -> None:
        for store in self._all:
            store.settle()

    def trim(self) -> None:
        """Frees the buffers that the last step did not need.

        After the first step it frees every idle one, since some served only the start. So it does with the weights on
        disk: the next forward pass can use the memory, and taking it again costs little beside the disk's time.
        """
        for store in self._all:
            store.trim(all_idle=isinstance(self.parameters, DiskStore) or not self._has_stepped)
        self._has_stepped = True

    def close(self) -> None:
        for store in self._all:
            store.close()


def _end_oldest(moving: _Moves) -> None:
    wait, buffer = moving.popleft()
    wait()
    del buffer  # not before the wait, or the allocator could lend it while it is in use


def _after(wait: Callable[[], None], tensor: Tensor) -> Tensor:
    wait()
    return tensor


def _flat(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.detach().to(dtype).contiguous().view(-1)
