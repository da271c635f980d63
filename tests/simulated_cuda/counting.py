"""Counts what a stretch of code asks of the simulated device: launches, copied bytes and host waits."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from simulated_cuda.extension import device
from simulated_cuda.kernels import launch

aten = torch.ops.aten
# CUDA has one kernel for each of these, where the simulated device would launch one for each tensor.
MULTI_TENSOR_WRITES = (
    aten._foreach_copy_.default,
    aten._foreach_add_.Scalar,
    aten._foreach_add_.List,
    aten._foreach_mul_.Scalar,
    aten._foreach_mul_.Tensor,
    aten._chunk_cat.out,
    aten.split_with_sizes_copy.out,
)
COPIES = {"copy_", "an upload", "a download"}
COPIES |= {f"aten::{name}" for name in ("cat", "_foreach_copy_", "_chunk_cat", "split_with_sizes_copy")}
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")


@dataclass
class Counts:
    """NCCL's own kernels are left out."""

    launches: Counter = field(default_factory=Counter)  # by kernel
    copied: Counter = field(default_factory=Counter)  # the bytes that the kernels which only copy or cast have written
    host_waits: int = 0


@contextmanager
def counting():
    """Yields the counts, which are filled in at the end of the block."""
    library, counts = torch.library.Library("aten", "IMPL"), Counts()
    for operator in MULTI_TENSOR_WRITES:
        library.impl(operator, as_one_launch(operator), "CUDA")
    library.impl(aten._foreach_norm.Scalar, norms, "CUDA")
    device.take_kernel_counts()
    waits = device.host_wait_count()
    try:
        yield counts
    finally:
        library._destroy()
    counts.host_waits = device.host_wait_count() - waits
    for name, (launches, written) in device.take_kernel_counts().items():
        if not name.startswith(COLLECTIVES):
            counts.launches[name] = launches
        if name in COPIES:
            counts.copied[name] = written


def as_one_launch(operator):
    def kernel(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))
        writes = tree_leaves(kwargs["out"] if "out" in kwargs else args[0])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        reads = [tensor for tensor in tensors if not any(tensor is written for written in writes)]
        places = {id(tensor): place for place, tensor in enumerate(reads + writes)}
        outline = [(places.get(id(leaf)), None if id(leaf) in places else leaf) for leaf in leaves]

        def run(*aliases):
            args, kwargs = tree_unflatten([leaf if at is None else aliases[at] for at, leaf in outline], structure)
            operator(*args, **kwargs)

        launch(operator._schema.name, run, reads=reads, writes=writes)
        return writes[0] if operator._schema.returns else None

    return kernel


def norms(tensors, order=2, dtype=None):
    count = len(tensors)
    results = [tensor.new_empty((), dtype=dtype) for tensor in tensors]

    def run(*aliases):
        for tensor, result in zip(aliases[:count], aliases[count:], strict=True):
            result.copy_(torch.linalg.vector_norm(tensor, order, dtype=torch.float64))

    launch("aten::_foreach_norm", run, reads=list(tensors), writes=results)
    return results
