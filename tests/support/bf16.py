"""Makes bf16 usable for a real model on a CPU without bf16 instructions, where torch's own matmul would take hours."""

import torch

from phalanx.runtime.device import HOST, has_fast_bf16

KERNELS = torch.library.Library("aten", "IMPL")


def emulate_bf16_matmul():
    """Computes bf16 matmuls in fp32 for the rest of this process, unless the CPU has instructions for them."""
    if not has_fast_bf16(HOST):
        KERNELS.impl("mm", widened, "CPU")
        KERNELS.impl("mm.out", lambda left, right, *, out: out.copy_(widened(left, right)), "CPU")


def widened(left, right):
    """Returns what bf16 hardware computes: sums in fp32, rounded once."""
    return torch.addmm(torch.empty(()), left.float(), right.float(), beta=0).to(left.dtype)
