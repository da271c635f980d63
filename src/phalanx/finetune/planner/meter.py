"""Counts the memory and the time of torch's operations on meta tensors, which have shapes and no values."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.finetune.planner.hardware import DeviceSpec
from phalanx.model.fusion import causal_attention, residual_rms_norm, rms_norm, rotate, swiglu
from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.fusion.attention.operator import attention
from phalanx.model.fusion.attention.tiled import TILES
from phalanx.runtime.torch_private import TorchDispatchMode, grouped_mm

aten = torch.ops.aten
_MATMULS = (
    aten.mm.default,
    aten.mm.out,
    aten.addmm.default,
    aten.addmm_.default,
    aten.bmm.default,
    aten.baddbmm.default,
)
_ATTENTION = {  # with the matmuls of each, the place of its query, and that of `is_causal`
    aten._scaled_dot_product_flash_attention_for_cpu.default: (2, 0, 4),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (5, 1, 7),
}
_OUR_ATTENTION = {  # with the matmuls of each, and the place of its query
    torch.ops.phalanx.attend.default: (2, 0),
    torch.ops.phalanx.attend_backward.default: (5, 4),
}
_ATTENTION_RATE = 0.5  # of that of a plain matmul
_BACKWARD = 2.5  # times the forward pass of a fused kernel
_UNWRITTEN = (
    aten.empty.memory_format,
    aten.empty_permuted.default,
    aten.new_empty.default,
    aten.empty_like.default,
    aten._unsafe_view.default,
)

_results: dict[Any, Any] = {}  # shapes, strides and types by call, since torch works them out in Python


class Meter(TorchDispatchMode):
    """Counts the bytes that are allocated inside it (`live`, `peak`), and the `seconds` that the device would take."""

    def __init__(self, device: DeviceSpec, *, packed: bool) -> None:
        super().__init__()
        self._device, self._packed = device, packed
        self.live = self.peak = self.largest = 0
        self.seconds = 0.0
        self.sent: defaultdict[str, float] = defaultdict(float)  # bytes, by axis
        self.attention_repeats = 1

    def spent(self) -> tuple[float, dict[str, float]]:
        return self.seconds, dict(self.sent)

    def repeat(self, start: tuple[float, dict[str, float]], times: float) -> None:
        """Charges what was spent since `start` that many times more."""
        self.seconds += times * (self.seconds - start[0])
        for axis, sent in self.sent.items():
            self.sent[axis] += times * (sent - start[1].get(axis, 0))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            # What transformers asks of a batch is whether each sequence is one document.
            return not self._packed if args[0].dtype == torch.bool else 1
        if func is aten.equal.default:
            return True
        if func.is_view:
            return func(*args, **kwargs)
        result = _run(func, args, kwargs)
        inputs, outputs = _tensors([*args, *kwargs.values()]), _tensors([result])
        known = [tensor.untyped_storage() for tensor in inputs]
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.is_meta):
            if not any(storage is other for other in known):
                size = storage.nbytes()
                self.live += size
                self.largest = max(self.largest, size)
                weakref.finalize(storage, self._free, size).atexit = False
        # Under a mode, autograd sums two gradients into a third tensor. Otherwise it does so in place.
        if func is not aten.add.Tensor or torch.is_grad_enabled():
            # A CPU first copies a term of another type.
            widened = func is aten.add_.Tensor and not self._device.is_gpu and inputs[0].dtype != inputs[-1].dtype
            self.peak = max(self.peak, self.live + (inputs[-1].numel() * inputs[0].itemsize if widened else 0))
        if self._device.is_gpu and func is torch.ops.phalanx.attend_backward.default:
            is_flash = args[4].itemsize == 2 and not args[-2]  # without a soft cap
            self.peak = max(self.peak, self.live + (_flash_workspace if is_flash else _tiled_workspace)(*args[4:7]))
        elif self._device.is_gpu and func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            self.peak = max(self.peak, self.live + _flash_workspace(*args[1:4]))
        if func not in _UNWRITTEN:
            self._spend(func, args, inputs, outputs)
        return result

    def _free(self, size: int) -> None:
        self.live -= size

    def _spend(self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        device, flops = self._device, 0.0
        if func in _MATMULS:
            flops = 2 * outputs[0].numel() * args[-2].shape[-1]
        elif func in _ATTENTION:
            matmuls, query, causal = _ATTENTION[func]
            share = 0.5 if args[causal:] and args[causal] else 1
            flops = 2 * matmuls * args[query].numel() * args[query + 1].shape[-2] * share / _ATTENTION_RATE
            flops *= self.attention_repeats
        elif func in _OUR_ATTENTION:  # as if each sequence were one document
            matmuls, query = _OUR_ATTENTION[func]
            length, window = args[query].shape[2], args[-3]
            keys = length / 2 if window is None else window * (1 - window / (2 * length))  # of an average query
            flops = 2 * matmuls * args[query].numel() * keys * self.attention_repeats / _ATTENTION_RATE
        elif func is aten.embedding.default:
            inputs = outputs
        computing = flops and flops / flop_rate(device, outputs[0].dtype)
        moving = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in (*inputs, *outputs)) / device.bandwidth
        self.seconds += max(computing, moving, device.call) if device.is_gpu else computing + moving + device.call


def flop_rate(device: DeviceSpec, dtype: torch.dtype) -> float:
    is_fast = device.has_bf16 if dtype == torch.bfloat16 else dtype == torch.float16 and device.is_gpu
    return device.half if is_fast else device.single


def _flash_workspace(query: Tensor, key: Tensor, value: Tensor) -> int:
    """FlashAttention's backward sums the query's gradient in fp32, and has a key and a value for every query head."""
    sums = 4 * query.shape[:3].numel() * -(-query.shape[3] // 32) * 32
    copies = sum(each.nbytes for each in (query, key, value) if not each.transpose(1, 2).is_contiguous())
    return sums + copies + 2 * query.nbytes * (key.shape[1] != query.shape[1])


def _tiled_workspace(query: Tensor, key: Tensor, value: Tensor) -> int:
    scores = query.shape[1] * math.prod(min(side, query.shape[2]) for side in TILES["cuda"])
    return 3 * query.nbytes + key.nbytes + value.nbytes + 3 * 4 * scores  # copies, and three tiles of scores


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [value for value in flat if isinstance(value, Tensor)]


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func._schema.is_mutable or func in _UNWRITTEN:
        return func(*args, **kwargs)
    key = func, _outline(args), _outline([*kwargs.items()])
    if found := _results.get(key):
        return torch.empty_strided(*found[:2], dtype=found[2], device="meta")
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        _results[key] = _outline(result)
    return result


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


class Kernels(TorchFunctionMode):
    """Where torch picks a kernel by the device, picks one that keeps what the real device's keeps."""

    def __init__(self, device: DeviceSpec, meter: Meter, across: Callable[..., Tensor] | None = None) -> None:
        """`across` attends over a context group's tokens. It takes the three tensors, the window and the formula."""
        super().__init__()
        self._device, self._meter, self._across = device, meter, across

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._across and func in (causal_attention, functional.scaled_dot_product_attention):
            is_ours = func is causal_attention
            formula = Formula(*args[4:], **kwargs) if is_ours else Formula(1.0)
            with Kernels(self._device, self._meter):
                return self._across(*args[:3], args[3].window if is_ours else None, formula)
        elif func is functional.scaled_dot_product_attention:
            if self._device.is_gpu or not kwargs.get("dropout_p"):  # the CPU has no fused kernel with dropout
                return _fused_attention(*args, **kwargs)
        elif func is functional.dropout and self._device.is_gpu and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        elif func is grouped_mm:
            return _Experts.apply(args[0], args[1], self._meter, self._device)
        elif func is causal_attention:
            with self:  # it may call torch's
                return attention(*args, **kwargs)
        elif func in (rms_norm, residual_rms_norm, rotate, swiglu):
            return self._charged(func, args)
        return func(*args, **kwargs)

    def _charged(self, kernel: Callable[..., Tensor], args: Any) -> Tensor:
        """Runs one of our own kernels and adds its time, since the meter sees only what it allocates."""
        out, device, meter = kernel(*args), self._device, self._meter
        seconds = sum(tensor.nbytes for tensor in _tensors([*args[:3], out])) / device.bandwidth
        meter.seconds += seconds
        if trained := [tensor for tensor in _tensors([out]) if tensor.requires_grad]:
            trained[0].register_hook(lambda _: setattr(meter, "seconds", meter.seconds + _BACKWARD * seconds))
        return out


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, _: float = 0, is_causal: bool = False, **__: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    fused = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=attn_mask)
    return fused[0][..., : value.shape[-1]] if value.shape[-1] < query.shape[-1] else fused[0]


class _Experts(torch.autograd.Function):
    """Multiplies each row by the matrix of one expert. On the meta device, torch has this in bf16 alone."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, meter: Meter, device: DeviceSpec) -> Tensor:
        flops = 2 * len(rows) * math.prod(weights.shape[1:])
        ctx.meter, ctx.seconds = meter, max(flops / flop_rate(device, rows.dtype), weights.nbytes / device.bandwidth)
        ctx.shapes = rows.shape, weights.shape
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        meter.seconds += ctx.seconds
        return rows.new_empty(len(rows), weights.shape[-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
        ctx.meter.seconds += ctx.seconds * sum(wanted)
        made = (grads[0].new_empty(shape) if needed else None for shape, needed in zip(ctx.shapes, wanted, strict=True))
        return *made, None, None
