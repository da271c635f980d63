"""Moves any value between the ranks of a pipeline.

A header goes first, over the host's group: the value's structure, and each tensor's shape and type. The receiver
allocates from it, so shapes may change at any time and the host never waits for the device. A send does not wait.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed import Work
from phalanx.distributed.mesh import Mesh
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, dump, load

_MOST_IN_FLIGHT = 8  # sends; each keeps its tensors alive


class _Parcel:
    """Tensors keep their order of dimensions in memory, and the CPU if they are on it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._made = device, dict[int, Tensor]()
        self.on_device: list[Tensor] = []
        self.on_host: list[Tensor] = []

    def pack(self, value: Any) -> Tensor:
        header = bytearray(dump(value, self._describe))
        self._made.clear()
        return torch.frombuffer(header, dtype=torch.uint8)

    def unpack(self, header: Tensor) -> Any:
        """The value's tensors are still to be received."""
        return load(header.numpy().tobytes(), self._build)

    def _describe(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsendableError(f"a sparse, nested or quantized tensor {tuple(tensor.shape)} cannot cross a cut")
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous() and 0 not in (strides := tensor.detach().stride()):
            order.sort(key=lambda dim: -strides[dim])
        if id(tensor) not in self._made:
            self._made[id(tensor)] = tensor
            self._add(tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous())
        return id(tensor), tuple(tensor.shape), tensor.dtype, order, tensor.is_cpu

    def _build(self, description: Any) -> Tensor:
        key, shape, dtype, order, on_cpu = description
        if key not in self._made:
            self._made[key] = torch.empty_permuted(shape, order, dtype=dtype, device="cpu" if on_cpu else self._device)
            self._add(self._made[key].data.permute(order))
        return self._made[key]

    def _add(self, tensor: Tensor) -> None:
        (self.on_device if tensor.device == self._device else self.on_host).append(tensor)


class P2P:
    def __init__(self, mesh: Mesh) -> None:
        self._host, self._group, self._device = mesh.headers, mesh.pipeline, mesh.device
        self._in_flight: deque[tuple[int, list[Work], Any]] = deque()

    def pack(self, value: Any) -> tuple[Tensor, _Parcel]:
        """Apart from `transfer`, so that a value which cannot travel fails before its peer waits for it."""
        return (parcel := _Parcel(self._device)).pack(value), parcel

    def transfer(self, peer: int, packed: tuple[Tensor, _Parcel] | None, receives: bool, what: str) -> Any:
        """Sends, receives or both. Returns what it received."""
        works: list[Work] = []

        def move(on_host: bool, sent: list[Tensor], landings: list[Tensor]) -> None:
            if sent or landings:
                group, pairs = (
                    self._host if on_host else self._group,
                    ([(t, peer) for t in ts] for ts in (sent, landings)),
                )
                works.append(group.transfer(*pairs, what=what))
                if landings:
                    works.pop().wait()

        header, ours, theirs = packed[0] if packed else None, packed[1] if packed else None, _Parcel(self._device)
        length, their_length = torch.tensor([0 if header is None else len(header)]), torch.tensor([0])
        move(True, [length] if ours else [], [their_length] if receives else [])
        their_header = torch.empty(int(their_length), dtype=torch.uint8)
        move(True, [] if header is None else [header], [their_header] if receives else [])
        value = theirs.unpack(their_header) if receives else None
        move(True, ours.on_host if ours else [], theirs.on_host)
        move(False, ours.on_device if ours else [], theirs.on_device)
        if receives:  # the peer has passed every earlier transfer with this rank
            self._settle([sent for sent in self._in_flight if sent[0] == peer])
        if works:
            self._in_flight.append((peer, works, (length, packed)))
        self._settle(list(self._in_flight)[:-_MOST_IN_FLIGHT])
        return value

    def send(self, peer: int, value: Any, what: str) -> None:
        self.transfer(peer, self.pack(value), False, what)

    def receive(self, peer: int, what: str) -> Any:
        return self.transfer(peer, None, True, what)

    def spread(self, packed: tuple[Tensor, _Parcel] | None, source: int, what: str) -> Any:
        """From `source` to all the other ranks, which return it."""
        if self._host.rank != source:
            return self.receive(source, what)
        for peer in (peer for peer in range(self._host.size) if peer != source):
            self.transfer(peer, packed, False, what)
        self.finish()
        return None

    def finish(self) -> None:
        self._settle(list(self._in_flight))

    def _settle(self, sends: list[tuple[int, list[Work], Any]]) -> None:
        for _, works, _ in sends:
            for work in works:
                work.wait()
        self._in_flight = deque(sent for sent in self._in_flight if not any(sent is done for done in sends))
