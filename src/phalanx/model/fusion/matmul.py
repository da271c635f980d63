"""Our bf16 matmul for the CPU, and a linear layer that uses it and writes its weight's gradient to a sink.

The matmul is native where the CPU multiplies bf16. Elsewhere it goes through fp32, since torch's own is then many times
slower.
"""

import math
import threading
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model import gradient_sinks
from phalanx.model.fusion.dispatch import are_plain, has_kernels, lacks_amx_build
from phalanx.model.kept_outputs import is_keeping_outputs
from phalanx.model.linear import linear_backward
from phalanx.runtime import native
from phalanx.runtime.device import HOST, has_fast_bf16
from phalanx.runtime.torch_private import dispatch_stack_depth, is_any_autocast_enabled

_MIN_ELEMENTS = 256 * 256  # output elements per thread; with fewer, packing costs more than it gains
_MIN_WIDENED_WORK = 2**20  # multiplications
_TILE = 1024
_scratch = threading.local()


def has_bf16_matmul() -> bool:
    return has_kernels() and native.extension.multiplies() and not lacks_amx_build()


def is_faster_than_torchs() -> bool:
    return has_bf16_matmul() or not has_fast_bf16(HOST)


def matmul_bf16(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None, *, fuses: bool = True
) -> Tensor:
    """Computes `left @ right + bias` for two matrices, into `out` if given, which must be contiguous."""
    fits = left.shape[1] == right.shape[0] and (bias is None or bias.shape == right.shape[1:])
    if fuses and fits and not torch.is_grad_enabled() and _kernel_takes(left, right, bias, out):
        return _kernel_matmul(left, right, bias, out)
    return _torch_matmul(left, right, bias, out)


def matmul_into(total: Tensor, left: Tensor, right: Tensor, *, adds: bool, fuses: bool = True) -> bool:
    """Writes or adds `left @ right` to a contiguous `total` of the same type, or of fp32.

    Returns False, and does nothing, where that would need a temporary.
    """
    if fuses and _kernel_takes(left, right) and not _is_left_to_torch(left, right):
        if not has_bf16_matmul():
            _widened_matmul(left, right, None, total, adds=adds)
        elif total.dtype == left.dtype and not adds:
            _kernel_matmul(left, right, out=total)
        else:
            return False
    elif total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=int(adds), out=total)
    elif total.is_cuda and total.dtype == torch.float32 and left.itemsize == 2 and has_fast_bf16(total.device):
        torch.addmm(total, left, right, torch.float32, beta=int(adds), out=total)
    else:
        return False
    return True


def has_large_gradient(weight: Tensor) -> bool:
    """Whether a linear layer gains by writing this weight's gradient to its sink, on any device and in any type."""
    return weight.requires_grad and weight.numel() >= gradient_sinks.MIN_ELEMENTS


@wrap_torch_function(lambda x, weight, bias: (x, weight, bias))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        x.dim() > 1
        and not x.is_nested
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() + weight.numel() >= _MIN_ELEMENTS
    ):
        views = weight.view_as(weight), None if bias is None else bias.view_as(bias)  # ZeRO-3 all-gathers them here
        given = (x, views[0]) if views[1] is None else (x, *views)
        is_direct = torch.is_grad_enabled() and has_large_gradient(views[0]) and are_plain(*given)
        if (is_direct or _kernel_takes(*given)) and (bias is None or bias.shape == weight.shape[:1]):
            return _Linear.apply(x, *views)
    return functional.linear(x, weight, bias)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a linear layer inside an autograd function. The result is no view, so it may be changed in place."""
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    matmul = _kernel_matmul if _kernel_takes(x, weight, bias) else _torch_matmul
    matmul(x.flatten(0, -2), weight.T, bias, out.flatten(0, -2))
    return out


def traced_linear(layer: Any, x: Tensor) -> Tensor:
    """Replaces `nn.Linear.forward` under torch.compile, which keeps our kernel in its graph as a custom op."""
    weight, bias = layer.weight, layer.bias
    is_bf16 = all(each is None or each.dtype == torch.bfloat16 for each in (x, weight, bias))
    if not is_bf16 or type(x) is not Tensor or x.dim() < 2 or is_any_autocast_enabled():
        return functional.linear(x, weight, bias)
    return _matmul(x.flatten(0, -2), weight.T, bias).unflatten(0, x.shape[:-1])


@torch.library.custom_op("phalanx::matmul", mutates_args=())
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return matmul_bf16(left, right, bias)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    needs_left_grad, needs_right_grad = ctx.needs_input_grad[:2]
    ctx.save_for_backward(inputs[0] if needs_right_grad else None, inputs[1] if needs_left_grad else None)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    weight = None if right is None else right.T
    left_grad, weight_grad, bias_grad = linear_backward(
        grad, left, weight, needs_bias_grad=ctx.needs_input_grad[2], matmul=lambda a, b: _matmul(a, b, None)
    )
    return left_grad, None if weight_grad is None else weight_grad.T, bias_grad


_matmul.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))
_matmul.register_autograd(_matmul_backward, setup_context=_save_operands)


def _kernel_takes(first: Tensor, *others: Tensor | None) -> bool:
    given = (each for each in others if each is not None)
    return first.is_cpu and first.dtype == torch.bfloat16 and are_plain(first, *given) and is_faster_than_torchs()


def _torch_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def _is_left_to_torch(left: Tensor, right: Tensor) -> bool:
    outputs = len(left) * right.shape[1]
    if dispatch_stack_depth():  # as under FlopCounterMode
        return True
    if has_bf16_matmul():
        return outputs < _MIN_ELEMENTS * torch.get_num_threads()
    return outputs * len(right) < _MIN_WIDENED_WORK


def _kernel_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if is_keeping_outputs():
        return _matmul(left, right, bias) if out is None else out.copy_(_matmul(left, right, bias))
    (rows, inner), columns, threads = left.shape, right.shape[1], torch.get_num_threads()
    if _is_left_to_torch(left, right):
        return _torch_matmul(left, right, bias, out)
    out = left.new_empty(rows, columns) if out is None else out
    assert out.shape == (rows, columns) and out.is_contiguous()
    if not has_bf16_matmul():
        return _widened_matmul(left, right, bias, out)
    left, right = (each if 1 in each.stride() else each.contiguous() for each in (left, right))
    bias = None if bias is None else bias.contiguous()
    operands = (left.data_ptr(), *left.stride(), rows), (right.data_ptr(), *right.stride()[::-1], columns)
    native.extension.multiply(*operands, native.typed_address(bias)[0], out.data_ptr(), inner, threads)
    return out


def _widened_matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, *, adds: bool = False) -> Tensor:
    """Accumulates in fp32 and rounds once. It widens a tile at a time, since an operand may be a whole head."""
    side = _TILE * math.isqrt(torch.get_num_threads())  # all threads share a tile, so each keeps as much to do
    for row, column in product(range(0, len(out), side), range(0, out.shape[1], side)):
        rows, columns = slice(row, row + side), slice(column, column + side)
        place = out[rows, columns]
        total = place if out.dtype == torch.float32 else _widened(place, 0, copies=adds)
        pairs = zip(left[rows].split(_TILE, 1), right[:, columns].split(_TILE), strict=True)
        for number, (lefts, rights) in enumerate(pairs):
            total.addmm_(_widened(lefts, 1), _widened(rights, 2), beta=int(adds or number > 0))
        place.copy_(total if bias is None else total.add_(bias[columns]))
    return out


def _widened(tile: Tensor, number: int, *, copies: bool = True) -> Tensor:
    """Returns a tile in fp32, in one of this thread's three buffers. Thousands of new ones would fragment the heap."""
    if tile.stride(0) < tile.stride(1):
        return _widened(tile.T, number, copies=copies).T
    buffers = vars(_scratch).setdefault("buffers", {})
    if number not in buffers or len(buffers[number]) < tile.numel():
        with torch.inference_mode(False):
            buffers[number] = torch.empty(tile.numel(), dtype=torch.float32, device=HOST)
    wide = buffers[number][: tile.numel()].view(tile.shape)
    return wide.copy_(tile) if copies else wide


class _Linear(torch.autograd.Function):
    """`weight` is a view of the layer's whole weight, which nobody else has."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x_grad, needs_weight_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight_grad else None, weight if needs_x_grad else None)
        return project(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        matmul = _kernel_matmul if not torch.is_grad_enabled() and _kernel_takes(grads[0], x, weight) else _torch_matmul
        sink = None
        if x is not None and are_plain(grads[0], x):
            sink = gradient_sinks.find_sink(ctx.next_functions[1][0].next_functions[0])
        return linear_backward(
            grads[0],
            x,
            weight,
            needs_bias_grad=ctx.needs_input_grad[2],
            matmul=matmul,
            weight_matmul=partial(gradient_sinks.deliver, [sink], ctx.next_functions[0]) if sink else None,
        )
