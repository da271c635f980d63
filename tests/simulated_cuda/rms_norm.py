"""CUDA's fused RMS norm, which keeps only its input and one float for each token. The CPU has just the formula."""

import torch

from simulated_cuda.kernels import ATEN, launch


def forward(hidden, shape, weight=None, eps=None):
    dims, wide = tuple(range(-len(shape), 0)), torch.promote_types(hidden.dtype, torch.float32)
    out = torch.empty_like(hidden, memory_format=torch.contiguous_format)
    inverse_root = hidden.new_empty(*hidden.shape[: -len(shape)], *(1 for _ in shape), dtype=wide)

    def kernel(hidden, weight, out, inverse_root):
        mean_square = hidden.to(wide).square().mean(dims, keepdim=True)
        inverse_root.copy_((mean_square + (torch.finfo(wide).eps if eps is None else eps)).rsqrt())
        out.copy_(hidden * inverse_root * weight)

    launch("rms_norm", kernel, reads=[hidden, or_ones(weight, hidden, shape)], writes=[out, inverse_root])
    return out, inverse_root


def backward(grad, hidden, shape, inverse_root, weight, wanted):
    dims, weight = tuple(range(-len(shape), 0)), or_ones(weight, hidden, shape)
    grads = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in (hidden, weight)]

    def kernel(grad, hidden, inverse_root, weight, hidden_grad, weight_grad):
        normed, scaled = hidden * inverse_root, grad.to(inverse_root.dtype) * weight
        hidden_grad.copy_((scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * inverse_root)
        weight_grad.copy_((grad * normed).sum_to_size(weight.shape))

    launch("rms_norm_backward", kernel, reads=[grad, hidden, inverse_root, weight], writes=grads)
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))


def or_ones(weight, hidden, shape):
    return hidden.new_ones(shape) if weight is None else weight


def install():
    ATEN.impl("_fused_rms_norm", forward, "CUDA")
    ATEN.impl("_fused_rms_norm_backward", backward, "CUDA")
