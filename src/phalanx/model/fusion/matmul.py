"""Matrix products in bf16, and the linear layer that is made of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.dispatch import are_plain, has_kernels, misses_amx
from phalanx.runtime import native

_LEAST = 256 * 256  # of a result's elements for each thread; with fewer, packing the factors costs more than it gains


def has_products() -> bool:
    return has_kernels() and native.extension.multiplies() and not misses_amx()


def matmul_bf16(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None, *, fuses: bool = True
) -> Tensor:
    """`left @ right + bias` of two matrices, into a contiguous `out` if there is one."""
    fits = left.shape[1] == right.shape[0] and (bias is None or bias.shape == right.shape[1:])
    is_ours = fuses and fits and not torch.is_grad_enabled() and _is_ours(left, right, bias, out)
    return (_by_kernel if is_ours else _by_torch)(left, right, bias, out)


@wrap_torch_function(lambda x, weight, bias: (x, weight, bias))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() > 1 and not x.is_nested and x.shape[-1:] == weight.shape[1:] and x.numel() + weight.numel() >= _LEAST:
        wholes = weight.view_as(weight), None if bias is None else bias.view_as(bias)  # no parameters
        if _is_ours(x, *wholes) and (bias is None or bias.shape == weight.shape[:1]):
            return _Linear.apply(x, *wholes)
    return functional.linear(x, weight, bias)


def traced_linear(layer: Any, x: Tensor) -> Tensor:
    """`nn.Linear.forward` for the compiler, which keeps our kernel in its graph as an operator."""
    weight, bias = layer.weight, layer.bias
    is_bf16 = all(each is None or each.dtype == torch.bfloat16 for each in (x, weight, bias))
    if not is_bf16 or type(x) is not Tensor or x.dim() < 2 or torch._C._is_any_autocast_enabled():
        return functional.linear(x, weight, bias)
    return _matmul(x.flatten(0, -2), weight.T, bias).unflatten(0, x.shape[:-1])


@torch.library.custom_op("phalanx::matmul", mutates_args=())
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return matmul_bf16(left, right, bias)


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    for_left, for_right = ctx.needs_input_grad[:2]
    ctx.save_for_backward(inputs[0] if for_right else None, inputs[1] if for_left else None)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return (
        None if right is None else _matmul(grad, right.T, None),
        None if left is None else _matmul(grad.T, left, None).T,  # which is laid out like the weight
        grad.sum(0) if ctx.needs_input_grad[2] else None,
    )


_matmul.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))
_matmul.register_autograd(_matmul_backward, setup_context=_save_factors)


def _is_ours(first: Tensor, *others: Tensor | None) -> bool:
    given = (each for each in others if each is not None)
    return first.is_cpu and first.dtype == torch.bfloat16 and are_plain(first, *given) and has_products()


def _by_torch(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def _by_kernel(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    (rows, terms), columns, threads = left.shape, right.shape[1], torch.get_num_threads()
    if rows * columns < _LEAST * threads or torch._C._len_torch_dispatch_stack():  # such as a counter of operations
        return _by_torch(left, right, bias, out)
    out = left.new_empty(rows, columns) if out is None else out
    assert out.shape == (rows, columns) and out.is_contiguous()
    left, right = (each if 1 in each.stride() else each.contiguous() for each in (left, right))
    bias = None if bias is None else bias.contiguous()
    factors = (left.data_ptr(), *left.stride(), rows), (right.data_ptr(), *right.stride()[::-1], columns)
    native.extension.multiply(*factors, native.typed_address(bias)[0], out.data_ptr(), terms, threads)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        out = x.new_empty(*x.shape[:-1], weight.shape[0])  # no view, which the model could not change in place
        _by_kernel(x.flatten(0, -2), weight.T, bias, out.flatten(0, -2))
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grads[0].flatten(0, -2)
        product = _by_kernel if not torch.is_grad_enabled() and _is_ours(grad, x, weight) else _by_torch
        return (
            None if weight is None else product(grad, weight).view(*grads[0].shape[:-1], -1),
            None if x is None else product(grad.T, x.flatten(0, -2)),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )
