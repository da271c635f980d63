"""Sends any value between the ranks of a pipeline.

A header goes first, over the CPU group: the value's structure, and each tensor's shape and dtype. The receiver
allocates from it, so shapes may change at any time and the host never waits for the device. A send does not wait.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.distributed import Group, Work
from phalanx.distributed.mesh import Mesh
from phalanx.parallel.pipeline.replay.pickling import UnsendableError, dump, load

_MOST_IN_FLIGHT = 8  # sends; each keeps its tensors alive


class _Payload:
    """Parts a value into a header and its tensors. A tensor keeps its memory layout, and stays on the CPU if it was."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._tensors = device, dict[int, Tensor]()
        self.on_device: list[Tensor] = []
        self.on_cpu: list[Tensor] = []

    def pack(self, value: Any) -> Tensor:
        header = bytearray(dump(value, self._describe))
        self._tensors.clear()
        return torch.frombuffer(header, dtype=torch.uint8)

    def unpack(self, header: Tensor) -> Any:
        """Returns the value with empty tensors, which are then to be received into."""
        return load(header.numpy().tobytes(), self._build)

    def _describe(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsendableError(
                f"a sparse, nested or quantized tensor {tuple(tensor.shape)} cannot cross a split point"
            )
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous() and 0 not in (strides := tensor.detach().stride()):
            order.sort(key=lambda dim: -strides[dim])
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor
            self._add(tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous())
        return id(tensor), tuple(tensor.shape), tensor.dtype, order, tensor.is_cpu

    def _build(self, description: Any) -> Tensor:
        key, shape, dtype, order, on_cpu = description
        if key not in self._tensors:
            self._tensors[key] = torch.empty_permuted(
                shape, order, dtype=dtype, device="cpu" if on_cpu else self._device
            )
            self._add(self._tensors[key].data.permute(order))
        return self._tensors[key]

    def _add(self, tensor: Tensor) -> None:
        (self.on_device if tensor.device == self._device else self.on_cpu).append(tensor)


class Packed(NamedTuple):
    """Holds a value that is ready to be sent."""

    header: Tensor
    payload: _Payload


class _PendingSend(NamedTuple):
    peer: int
    works: list[Work]
    keep_alive: Any


class P2P:
    """Sends and receives values between this rank and the others of its pipeline."""

    def __init__(self, mesh: Mesh) -> None:
        self._cpu_group, self._device_group, self._device = mesh.headers, mesh.pipeline, mesh.device
        self._in_flight: list[_PendingSend] = []

    def pack(self, value: Any) -> Packed:
        """Prepares a value for `transfer`. One that cannot be sent fails here, before its peer waits for it."""
        payload = _Payload(self._device)
        return Packed(payload.pack(value), payload)

    def transfer(self, peer: int, packed: Packed | None, what: str, *, receives: bool) -> Any:
        """Sends, receives or both. Returns what it received."""
        works: list[Work] = []

        def exchange(group: Group, sends: list[Tensor], targets: list[Tensor]) -> None:
            if not (sends or targets):
                return
            work = group.transfer([(t, peer) for t in sends], [(t, peer) for t in targets], what=what)
            if targets:
                work.wait()
            else:
                works.append(work)

        ours, theirs = packed.payload if packed else _Payload(self._device), _Payload(self._device)
        length, their_length = torch.tensor([len(packed.header) if packed else 0]), torch.tensor([0])
        exchange(self._cpu_group, [length] if packed else [], [their_length] if receives else [])
        their_header = torch.empty(int(their_length), dtype=torch.uint8)
        exchange(self._cpu_group, [packed.header] if packed else [], [their_header] if receives else [])
        value = theirs.unpack(their_header) if receives else None
        exchange(self._cpu_group, ours.on_cpu, theirs.on_cpu)
        exchange(self._device_group, ours.on_device, theirs.on_device)
        if receives:  # the peer has passed every earlier transfer with this rank
            self._wait([send for send in self._in_flight if send.peer == peer])
        if works:
            self._in_flight.append(_PendingSend(peer, works, (length, packed)))
        self._wait(self._in_flight[:-_MOST_IN_FLIGHT])
        return value

    def send(self, peer: int, value: Any, what: str) -> None:
        self.transfer(peer, self.pack(value), what, receives=False)

    def receive(self, peer: int, what: str) -> Any:
        return self.transfer(peer, None, what, receives=True)

    def broadcast(self, value: Any, source: int, what: str) -> Any:
        """Returns the `value` of rank `source` on all ranks of the pipeline."""
        if self._cpu_group.rank != source:
            return self.receive(source, what)
        packed = self.pack(value)
        for peer in range(self._cpu_group.size):
            if peer != source:
                self.transfer(peer, packed, what, receives=False)
        self.wait_all()
        return value

    def wait_all(self) -> None:
        self._wait(self._in_flight)

    def _wait(self, sends: list[_PendingSend]) -> None:
        for send in sends:
            for work in send.works:
                work.wait()
        self._in_flight = [send for send in self._in_flight if not any(send is done for done in sends)]
