"""Gives this process's torch the simulated device."""

import atexit
import os
import sys
from itertools import takewhile

from simulated_cuda import GPUS


def visible_gpus():
    """Returns the node's number for each GPU that this process sees. CUDA ignores all from the first invalid entry."""
    present = [str(number) for number in range(int(os.environ[GPUS]))]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    return [int(number) for number in takewhile(present.__contains__, map(str.strip, wanted))]


def install():
    if not (gpus := visible_gpus()):
        return
    from simulated_cuda import (
        bitsandbytes_kernels,
        convolution,
        ddp,
        distributed,
        flash_attention,
        operators,
        rms_norm,
        torch_cuda,
        triton_kernels,
    )
    from simulated_cuda.extension import device

    uuids = [f"simulated-{number}" for number in gpus]
    device.register_device(len(gpus))
    atexit.register(device.stop_streams)
    torch_cuda.install(uuids)
    distributed.install(uuids)
    ddp.install()
    operators.install()
    flash_attention.install()
    rms_norm.install()
    convolution.install()
    triton_kernels.install()
    bitsandbytes_kernels.install()
    if "COVERAGE_RUN" in os.environ:  # coverage.py cannot follow backward into autograd's own threads.
        sys.modules["torch"].autograd.set_multithreading_enabled(False)
