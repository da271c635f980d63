"""Everything that differs between CPU and CUDA, apart from the transports and the fused update."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.errors import ConfigError
from phalanx.runtime.torch_private import cpu_has_bf16

HOST = torch.device("cpu")
_PINNED_BYTES = 16 << 20  # the most that `upload` stages, since torch keeps pinned memory for the life of the process
_host_copies = WeakIdKeyDictionary()  # of uploaded tensors, with the version at which both were equal


def pick_device(setting: str, local_rank: int) -> torch.device:
    """Returns this rank's device, and makes it current. Ranks share the GPUs in turn if there are too few."""
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = int(setting.removeprefix("cuda:")) if ":" in setting else local_rank % max(gpus, 1)
    if index >= gpus:
        raise ConfigError(f"device: {setting} was asked for, but torch sees {gpus} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_identity(device: torch.device) -> str | None:
    """Identifies the GPU as NCCL does, which takes ranks with different NCCL_HOSTIDs to be on different nodes."""
    if device.type != "cuda":
        return None
    return f"{torch.cuda.get_device_properties(device).uuid}{os.environ.get('NCCL_HOSTID', '')}"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions a CPU emulates bf16, several times slower than it runs fp32.
    return cpu_has_bf16()


def recasts_weights(device: torch.device) -> bool:
    """Whether to cast a weight again rather than keep a copy. A GPU's memory is scarce, and quick to fill."""
    return device.type == "cuda"


def memory_in_use(device: torch.device) -> int | None:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def call_on(stream: torch.cuda.Stream | None, work: Callable[..., object], *arguments: object) -> None:
    """Queues `work` on `stream`, and keeps its place among the work of the current one."""
    if stream is None or stream == (here := torch.cuda.current_stream(stream.device)):
        work(*arguments)
        return
    stream.wait_stream(here)
    with torch.cuda.stream(stream):
        work(*arguments)
    here.wait_stream(stream)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor without making the host wait. Token ids, labels and positions stay known to `host_copy_of`."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device, non_blocking=device.type != "cpu")
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.requires_grad or not 0 < tensor.nbytes <= _PINNED_BYTES:
        return tensor.to(device, non_blocking=True)
    # A copy from pageable memory may wait for the stream. This one is ours, so the script can reuse its tensor too.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    uploaded = pinned.to(device, non_blocking=True)
    if not (uploaded.is_floating_point() or uploaded.is_inference()):
        _host_copies[uploaded] = pinned, uploaded._version
    return uploaded


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that gives a GPU tensor's values on the CPU, without waiting for work that is queued later."""
    on_host = tensor.to(HOST, non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def arrival() -> Tensor:
        event.synchronize()
        return on_host

    return arrival


def host_copy_of(tensor: Tensor) -> Tensor | None:
    """The values of an integer tensor, if the host has them without waiting. They must not be written."""
    if tensor.is_cpu:
        return tensor
    copy, version = _host_copies.get(tensor, (None, None))
    return copy if copy is not None and version == tensor._version else None


def keep_for_current_stream(tensor: Tensor, owner: torch.cuda.Stream | None) -> None:
    """Keeps the memory of a tensor that `owner` allocated from being reused before the current stream is done."""
    if owner is not None and owner != (here := torch.cuda.current_stream(owner.device)):
        tensor.record_stream(here)


def random_state(device: torch.device) -> Tensor | None:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else None


def set_random_state(device: torch.device, state: Tensor | None) -> None:
    if device.type == "cuda" and state is not None:
        torch.cuda.set_rng_state(state, device)


@dataclass(frozen=True)
class Copy:
    event: torch.cuda.Event
    origin: torch.cuda.Stream  # current when the copy began; the allocator reuses the GPU's buffer on this stream

    def order(self) -> None:
        """Makes later work on `origin` wait for the copy, while the host does not.

        Only then may the buffer be freed.
        """
        self.origin.wait_event(self.event)

    def finish(self) -> None:
        with torch.cuda.device(self.origin.device):  # or a new thread would take memory on the first GPU
            self.event.synchronize()


class Copier:
    """Copies between the CPU and a GPU, on a side stream for each direction.

    A copy follows the work that was queued before it, and every earlier copy to or from the same host memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._streams = [torch.cuda.Stream(device) for _ in ("up", "down") if device.type == "cuda"]
        self._last: dict[int, Copy] = {}  # by the address of the host's storage

    def start(self, target: Tensor, source: Tensor) -> Copy:
        stream, on_host = self._streams[target.is_cpu], target if target.is_cpu else source
        stream.wait_stream(origin := torch.cuda.current_stream(stream.device))
        if earlier := self._last.get(address := on_host.untyped_storage().data_ptr()):
            stream.wait_event(earlier.event)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._last[address] = Copy(stream.record_event(), origin)
        return self._last[address]

    def finish(self) -> None:
        while self._last:
            self._last.popitem()[1].finish()


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draws random numbers from `seed`, and leaves the script's own stream where it was."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for card in gpus:
            torch.cuda.default_generators[card].manual_seed(seed)
        yield
