"""`get_accelerator()`: the device of the engine, behind the calls that scripts make on DeepSpeed's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from phalanx.runtime.device import has_fast_bf16

__all__ = ["get_accelerator"]

_MEMORY_CALLS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_ALIASES = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}


class _Accelerator:
    """What the CPU and CUDA have in common. A call that is not here is that of `torch.cpu` or `torch.cuda`."""

    _name = "cpu"

    def __getattr__(self, name: str) -> Any:
        module = torch.get_device_module(self._name)
        if name in _ALIASES:
            return getattr(self, _ALIASES[name])
        if name.startswith("_") or not hasattr(module, name):
            raise AttributeError(f"get_accelerator().{name} is not supported on {self._name}")
        return getattr(module, name)

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def device_name(self, device_index: int | None = None) -> str:
        return self._name if device_index is None or self._name == "cpu" else f"{self._name}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._name == "cuda" else "gloo"

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return self._name == "cpu" or has_fast_bf16(self.device())

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()


class _Cuda(_Accelerator):
    _name = "cuda"

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.get_device_properties(device_index).total_memory

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor.pin_memory()

    def range_push(self, message: str) -> None:
        torch.cuda.nvtx.range_push(message)

    def range_pop(self) -> None:
        torch.cuda.nvtx.range_pop()


class _Cpu(_Accelerator):
    """Its memory figures are all the process's resident size."""

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    initial_seed = staticmethod(torch.initial_seed)

    def __getattr__(self, name: str) -> Any:
        if name in _MEMORY_CALLS:
            return lambda device_index=None: psutil.Process().memory_info().rss
        if name in ("empty_cache", "reset_peak_memory_stats", "range_push", "range_pop"):
            return lambda *_: None
        return super().__getattr__(name)

    def total_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().total

    def available_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().available

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor

    def stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()


def get_accelerator() -> _Accelerator:
    return _Cuda() if torch.cuda.is_available() else _Cpu()
