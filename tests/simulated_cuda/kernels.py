"""Launches Python functions as kernels of the simulated device."""

from functools import partial

import torch

from simulated_cuda.extension import device

ATEN = torch.library.Library("aten", "IMPL")


def launch(name, function, *, reads, writes):
    """Queues `function(*reads, *writes)` on the current stream. It gets CPU tensors on the same memory."""
    gpu = common_gpu(name, [*reads, *writes])
    device.launch(name, gpu, partial(call_plainly, function), reads, writes)


def call_plainly(function, *arguments):
    with torch._C.DisableTorchFunction():
        return function(*arguments)


def common_gpu(name, tensors):
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or not tensors[0].is_cuda:
        raise RuntimeError(f"Expected all tensors to be on the same GPU, but {name} got {sorted(map(str, devices))}")
    return tensors[0].device.index
