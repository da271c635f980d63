"""Phalanx's Triton kernels on the simulated device.

The native CPU kernels, which take the same arguments, stand in for them. With TRITON_INTERPRET=1 the real ones run in
Triton's interpreter, which is far slower.
"""

import math
import os
import sys
from functools import partial
from types import ModuleType

import torch

from simulated_cuda.extension import device
from simulated_cuda.kernels import call_plainly, common_gpu, launch


def tensors_among(name, arguments):
    """Returns the tensors by position. Triton launches on the current GPU, wherever they are."""
    tensors = {place: each for place, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
    if (gpu := common_gpu(name, list(tensors.values()))) != device.current_gpu():
        raise RuntimeError(f"{name} was launched on cuda:{device.current_gpu()} with tensors on cuda:{gpu}")
    return tensors


def launch_native(name, function, arguments, written):
    """Queues `function(native, *arguments)`. `written` holds the positions of the tensors that it writes."""
    from phalanx.runtime import native

    tensors = tensors_among(name, arguments)
    reads, writes = [place for place in tensors if place not in written], [each for each in written if each in tensors]
    plain = {place: None if place in tensors else each for place, each in enumerate(arguments)}

    def call(*aliases):
        function(native, *(plain | dict(zip(reads + writes, aliases, strict=True))).values())

    launch(name, call, reads=[tensors[place] for place in reads], writes=[tensors[place] for place in writes])


def launch_layer_kernel(name, written, *arguments):
    def call(native, *arguments):
        addresses = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
        addresses = [0 if each is None else each for each in addresses]
        getattr(native.extension, name)(*addresses, native.TYPE_CODES[arguments[0].dtype], 1)

    launch_native(name, call, arguments, written)


def swiglu(gate, up, out, gate_grad, *rest):
    launch_layer_kernel("swiglu", (2,) if gate_grad is None else (3, 4), gate, up, out, gate_grad, *rest)


def adam(parts, settings, grad_scale):
    from phalanx.optim.fused import AdamSlice, native_update
    from phalanx.runtime.device import upload

    counts = [(part.step, part.counter) for part in parts]

    def call(_, scale, table, *tensors):
        for number, (step, counter) in enumerate(counts):
            scales, *rest = tensors[6 * number : 6 * number + 6]
            part = AdamSlice(*rest, step, scales, counter)
            if not math.isnan(scale):
                native_update([part], settings[number], float(scale), 1)
            elif part.copy is not None:
                part.copy.copy_(part.master)

    table = upload(torch.zeros(len(parts), 18, dtype=torch.int64), parts[0].master.device)  # as the real one has
    tensors = [each for p in parts for each in (p.scales, p.master, p.exp_avg, p.exp_avg_sq, p.grad, p.copy)]
    written = {2 + place for place in range(len(tensors)) if place % 6 != 4}
    launch_native("adam", call, (grad_scale, table, *tensors), written)


STAND_INS = {
    "phalanx.optim.cuda_kernel": {"launch": adam},
    "phalanx.model.fusion.cuda_kernels": {
        "rms_norm": partial(launch_layer_kernel, "rms_norm", (3, 4)),
        "rms_norm_backward": partial(launch_layer_kernel, "rms_norm_backward", (4, 5)),
        "swiglu": swiglu,
        "rotate": partial(launch_layer_kernel, "rotate", (3,)),
        "cross_entropy": partial(launch_layer_kernel, "cross_entropy", (0, 2)),
    },
}


def interpret_on_aliases(interpret, executor, *arguments, **options):
    """Runs Triton's interpreter on CPU aliases. On CUDA tensors it would copy them, and so wait for the device."""
    name = executor.fn.__name__
    tensors = tensors_among(name, arguments)

    def call(*aliases):
        before = [alias.clone() for alias in aliases]
        on_cpu = dict(enumerate(arguments)) | dict(zip(tensors, aliases, strict=True))
        interpret(executor, *on_cpu.values(), **options)
        return [index for index, alias in enumerate(aliases) if bytes_of(alias) != bytes_of(before[index])]

    device.launch_now(name, device.current_gpu(), partial(call_plainly, call), list(tensors.values()))


def bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def install():
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton.runtime.interpreter import GridExecutor

        interpret = GridExecutor.__call__
        GridExecutor.__call__ = lambda *arguments, **options: interpret_on_aliases(interpret, *arguments, **options)
        return
    for name, launchers in STAND_INS.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(launchers)
