"""Operators without a CPU kernel: matmuls with an fp32 result from 16-bit factors, and histograms of integers."""

import torch

from simulated_cuda.kernels import ATEN, launch


def addmm_out(bias, left, right, out_dtype, *, beta=1, alpha=1, out):
    torch._check(left.dtype == right.dtype, lambda: "input dtypes must be the same")
    torch._check(
        out_dtype == left.dtype or (out_dtype == torch.float32 and left.itemsize == 2),
        lambda: "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
    )
    torch._check(out.dtype == out_dtype, lambda: "out_dtype must be the same as the dtype of the provided out tensor")
    torch._check(bias.dtype in (out_dtype, left.dtype), lambda: "self dtype must match either out_dtype or mat1 dtype")

    def multiply(bias, left, right, out):
        out.copy_(torch.addmm(bias.to(out_dtype), left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha))

    launch("addmm", multiply, reads=[bias, left, right], writes=[out.resize_(len(left), right.shape[1])])
    return out


def addmm(bias, left, right, out_dtype, **factors):
    return addmm_out(bias, left, right, out_dtype, **factors, out=left.new_empty(0, dtype=out_dtype))


def mm_out(left, right, out_dtype, *, out):
    return addmm_out(left.new_empty(()), left, right, out_dtype, beta=0, out=out)


def mm(left, right, out_dtype):
    return mm_out(left, right, out_dtype, out=left.new_empty(0, dtype=out_dtype))


def bmm(left, right, out_dtype):
    return torch.stack([mm(*factors, out_dtype) for factors in zip(left, right, strict=True)])


def histc(values, bins=100, min=0, max=0):
    def count(values, counts):
        counts.copy_(torch.histc(values.double(), bins, min, max))

    launch("histc", count, reads=[values], writes=[counts := values.new_empty(bins)])
    return counts


def install():
    ATEN.impl("histc", histc, "CUDA")
    ATEN.impl("bmm.dtype", bmm, "CUDA")
    overloads = {"mm.dtype": mm, "mm.dtype_out": mm_out, "addmm.dtype": addmm, "addmm.dtype_out": addmm_out}
    for name, function in overloads.items():
        ATEN.impl(name, function, "CUDA")
