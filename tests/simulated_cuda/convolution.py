"""Convolutions on the CPU's kernels. Left alone, torch would pick kernels that only CUDA has, as for depthwise ones."""

import torch

from simulated_cuda.kernels import ATEN, launch

aten = torch.ops.aten


def forward(source, weight, bias, *options):
    given = [source, weight, *([] if bias is None else [bias])]
    with torch._C._AutoDispatchBelowAutograd():
        out = source.new_empty(aten.convolution(source.to("meta"), weight.to("meta"), None, *options).shape)

    def kernel(source, weight, *rest):
        rest[-1].copy_(aten.convolution(source, weight, rest[0] if rest[1:] else None, *options))

    launch("convolution", kernel, reads=given, writes=[out])
    return out


def backward(grad, source, weight, bias_sizes, *options):
    *options, wanted = options
    grads = [source.new_empty(shape) for shape in (source.shape, weight.shape, grad.shape[1:2])]

    def kernel(grad, source, weight, *grads):
        found = aten.convolution_backward(grad, source, weight, grad.shape[1:2], *options, [True] * 3)
        for target, values in zip(grads, found, strict=True):
            target.copy_(values)

    launch("convolution_backward", kernel, reads=[grad, source, weight], writes=grads)
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))


def install():
    ATEN.impl("convolution", forward, "CUDA")
    ATEN.impl("convolution_backward", backward, "CUDA")
