"""Makes `torch.cuda` work. Most of its Python runs as it is, on replacements for the bindings that it calls."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from simulated_cuda.extension import device


@dataclass(frozen=True)
class Properties:
    """The simulated GPU poses as an H100."""

    uuid: str
    name: str = "Simulated GPU"
    total_memory: int = device.GPU_BYTES
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    memory_clock_rate: int = 2_619_000  # kHz
    memory_bus_width: int = 5120  # bits


def index_of(given):
    return torch.cuda._get_device_index(given, optional=True)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, torch.device("cuda"), enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(torch.cuda.current_stream() if stream is None else stream)
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        super().wait(torch.cuda.current_stream() if stream is None else stream)

    def synchronize(self):
        super().synchronize()

    def elapsed_time(self, end):
        return 1000 * (end._recorded_at - self._recorded_at)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def __eq__(self, other):
        return isinstance(other, torch.Stream) and (self.stream_id, self.device) == (other.stream_id, other.device)

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash((self.stream_id, self.device))


def exchange_device(index):
    if index < 0:
        return -1
    before = device.current_gpu()
    device.set_current_gpu(index)
    return before


def set_stream(stream_id, device_index, device_type):
    device.set_current_gpu(device_index)
    device.set_current_stream(stream_id, device_index)


def memory_stats(index):
    """Returns the allocator's statistics. Nothing is cached, so the allocated and the reserved bytes are equal."""
    current, peak = device.memory_stats(index)
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes")
    return {kind: {"all": {"current": current, "peak": peak}} for kind in kinds} | {"num_alloc_retries": 0}


def mem_get_info(given=None):
    return device.GPU_BYTES - device.memory_stats(index_of(given))[0], device.GPU_BYTES


def new_storage(cls, *sizes, usual=torch.UntypedStorage.__new__, **options):
    if options.get("device") is None or torch.device(options["device"]).type != "cuda":
        return usual(cls, *sizes, **options)
    return torch.empty(sizes or 0, dtype=torch.uint8, device=options["device"]).untyped_storage()


def resize_storage(storage, size, usual=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return usual(storage, size)
    device.resize_storage(storage, size)
    return storage


def compile_without_inductor(wrapper, graph, inputs, *, usual=torch._TorchCompileInductorWrapper.__call__, **options):
    """Compiles with `aot_eager`, which traces the same graphs as Inductor but generates no Triton kernels."""
    if any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return usual(wrapper, graph, inputs, **options)


def install(uuids):
    vars(torch._C).update(
        _cuda_getDevice=device.current_gpu,
        _cuda_setDevice=device.set_current_gpu,
        _cuda_getCurrentStream=device.current_stream,
        _cuda_getDefaultStream=device.default_stream,
        _cuda_setStream=set_stream,
        _cuda_synchronize=device.synchronize,
        _cuda_sleep=lambda cycles: device.launch("sleep", device.current_gpu(), lambda: None, [], []),
        _cuda_set_sync_debug_mode=device.set_sync_debug_mode,
        _cuda_get_sync_debug_mode=device.sync_debug_mode,
        _cuda_memoryStats=memory_stats,
        _cuda_resetPeakMemoryStats=device.reset_peak,
        _cuda_getMemoryFraction=lambda index: 1.0,
        _cuda_emptyCache=lambda: None,
    )
    vars(torch.cuda).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: len(uuids),
        _exchange_device=exchange_device,
        _maybe_exchange_device=partial(exchange_device),  # Dynamo wants two distinct functions.
        _get_device_properties=lambda index: Properties(uuids[index]),
        default_generators=tuple(map(device.default_generator, range(len(uuids)))),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        mem_get_info=mem_get_info,
        Stream=Stream,
        Event=Event,
    )
    torch.cuda.random.device_count = torch.cuda.device_count
    vars(torch.cuda.streams).update(Stream=Stream, Event=Event)
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch.UntypedStorage.resize_ = resize_storage
    torch._TorchCompileInductorWrapper.__call__ = compile_without_inductor
