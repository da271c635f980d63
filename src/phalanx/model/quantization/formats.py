"""The arithmetic of each quantized format, on blocks of weights that share a scale.

Codes are bytes of shape [..., blocks, bytes in a block], and scales have shape [..., blocks].
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from phalanx.errors import ConfigError

Kind = Literal["nf4", "fp4", "mxfp4", "fp8"]

BITSANDBYTES_KINDS = ("nf4", "fp4")
SCALES_IN_A_GROUP = 256  # under double quantization
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # MXFP4's magnitudes; a fourth bit is the sign
_EXPONENT_BIAS = 127
_DECODED_AT_ONCE = 1 << 24  # weights, which bounds the fp32 temporaries


def bitsandbytes_functions() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError:
        raise ConfigError("4-bit weights need bitsandbytes; install it with `pip install bitsandbytes`") from None
    return functional


def quantize_blocks(kind: Kind, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of `values`, which have shape [blocks, weights in a block]."""
    if kind in BITSANDBYTES_KINDS:
        values = values.float() if values.dtype == torch.float64 else values
        codes, state = bitsandbytes_functions().quantize_4bit(_flat(values), blocksize=values.shape[1], quant_type=kind)
        return codes.view(len(values), -1), state.absmax
    values = values.float()
    largest = values.abs().amax(1).clamp_(min=2.0**-100)
    if kind == "fp8":
        scales = largest / torch.finfo(torch.float8_e4m3fn).max
        return (values / scales[:, None]).to(torch.float8_e4m3fn).view(torch.uint8), scales
    exponents = largest.log2().floor_() - 2
    magnitudes = values.new_tensor(_E2M1)
    nearest = torch.bucketize(values.abs() / exponents.exp2()[:, None], (magnitudes[1:] + magnitudes[:-1]) / 2)
    nibbles = (nearest + 8 * values.signbit()).to(torch.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, (exponents + _EXPONENT_BIAS).to(torch.uint8)


def dequantize_blocks(kind: Kind, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a new tensor of shape [rows, blocks * weights in a block], for codes of shape [rows, blocks, bytes]."""
    rows, blocks, width = codes.shape
    block = width if kind == "fp8" else 2 * width
    if kind in BITSANDBYTES_KINDS:
        functions = bitsandbytes_functions()
        computed = torch.float32 if dtype == torch.float64 else dtype
        shape = torch.Size((rows, blocks * block))
        state = functions.QuantState(_flat(scales), shape, blocksize=block, quant_type=kind, dtype=computed)
        return functions.dequantize_4bit(_flat(codes)[:, None], state).to(dtype)
    values = torch.empty(rows * blocks, block, dtype=dtype, device=codes.device)
    step = _DECODED_AT_ONCE // block
    runs = values.split(step), codes.reshape(-1, width).split(step), scales.reshape(-1, 1).split(step)
    for out, some_codes, some_scales in zip(*runs, strict=True):
        if kind == "fp8":
            out.copy_(some_codes.view(torch.float8_e4m3fn).float().mul_(some_scales))
        else:
            pairs = _mxfp4_pairs(codes.device).index_select(0, some_codes.flatten().int())
            out.copy_(pairs.view(out.shape).mul_((some_scales.float() - _EXPONENT_BIAS).exp2()))
    return values.view(rows, blocks * block)


def quantize_scales(scales: Tensor) -> dict[str, Tensor]:
    """Double quantization: stores each scale's distance from the mean in 8 bits, with one fp32 scale for a group."""
    flat = scales.flatten()
    with _one_thread():  # the sum's rounding would depend on a rank's threads, and so on the layout
        offset = flat.mean()
    codes, state = bitsandbytes_functions().quantize_blockwise(flat - offset, blocksize=SCALES_IN_A_GROUP)
    return {"scales": codes, "group_scales": state.absmax, "table": state.code, "offset": offset}


def dequantize_scales(scales: Tensor, group_scales: Tensor, table: Tensor, offset: Tensor) -> Tensor:
    functions = bitsandbytes_functions()
    state = functions.QuantState(group_scales, code=table, blocksize=SCALES_IN_A_GROUP, dtype=torch.float32)
    return functions.dequantize_blockwise(_flat(scales), state).add_(offset).view(scales.shape)


def _flat(tensor: Tensor) -> Tensor:
    """bitsandbytes' kernels ignore strides."""
    return tensor.contiguous().view(-1)


@cache
def _mxfp4_pairs(device: torch.device) -> Tensor:
    """The two values that each byte stands for. The low four bits come first."""
    signed = [*_E2M1, *(-magnitude for magnitude in _E2M1)]
    return torch.tensor([(signed[byte & 15], signed[byte >> 4]) for byte in range(256)], device=device)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
