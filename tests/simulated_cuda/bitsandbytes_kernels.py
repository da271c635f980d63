"""bitsandbytes' codecs as kernels of the simulated device. Its own CPU kernels do the arithmetic."""

import sys
from types import ModuleType

import torch

from simulated_cuda.kernels import launch

LIBRARY = torch.library.Library("bitsandbytes", "IMPL")


def run_on_cpu(name, tensors, settings, outputs):
    def kernel(*aliases):
        results = getattr(torch.ops.bitsandbytes, name).default(*aliases[: len(tensors)], *settings)
        for out, result in zip(aliases[len(tensors) :], results if len(outputs) > 1 else [results], strict=True):
            out.copy_(result.view(out.shape))

    launch(name, kernel, reads=tensors, writes=outputs)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def new_scales(values, block):
    return values.new_empty(-(-values.numel() // block), dtype=torch.float32)


def quantize_4bit(values, block, kind, storage):
    codes = values.new_empty(-(-values.numel() // (2 * storage.itemsize)), 1, dtype=storage)
    return run_on_cpu("quantize_4bit", [values], (block, kind, storage), [codes, new_scales(values, block)])


def dequantize_4bit(codes, scales, block, kind, shape, dtype):
    values = codes.new_empty(shape, dtype=dtype)
    return run_on_cpu("dequantize_4bit", [codes, scales], (block, kind, shape, dtype), [values])


def quantize_blockwise(values, table, block):
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    return run_on_cpu("quantize_blockwise", [values, table], (block,), [codes, new_scales(values, block)])


def dequantize_blockwise(codes, scales, table, block, dtype):
    values = codes.new_empty(codes.shape, dtype=dtype)
    return run_on_cpu("dequantize_blockwise", [codes, scales, table], (block, dtype), [values])


def install():
    """Takes the place of the module that would register the kernels for a real GPU."""
    name = "bitsandbytes.backends.cuda.ops"
    sys.modules[name] = ModuleType(name)
    for kernel in (quantize_4bit, dequantize_4bit, quantize_blockwise, dequantize_blockwise):
        LIBRARY.impl(kernel.__name__, kernel, "CUDA")
