"""Gives `torch.distributed` the simulated NCCL, and Gloo the one CUDA collective that a CPU build lacks."""

import os
import socket
from functools import partialmethod

import torch
import torch.cuda.nccl
import torch.distributed as dist

from simulated_cuda.extension import device


class ProcessGroupNCCL(device.NcclBackend):
    """The simulated NCCL backend. csrc/nccl.h says where it blocks."""

    gpu_uuids = ()

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self._timeout = dist.default_pg_timeout

    def __init__(self, store, rank, size, options):
        gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        super().__init__(gloo, options._timeout, os.environ.get("NCCL_HOSTID", socket.gethostname()), self.gpu_uuids)

    def _group_start(self):
        """Torch calls this pair around aborting several communicators, and here an abort never blocks."""

    _group_end = _group_start


class StagedAllReduce:
    """Gloo's all-reduce of a CUDA tensor, which goes through pinned memory."""

    def __init__(self, tensor, start):
        self._tensor, self._staged = tensor.detach(), tensor.detach().to("cpu", non_blocking=True)
        torch.cuda.current_stream(tensor.device).record_event().synchronize()
        self._work = start(self._staged)

    def is_completed(self):
        return self._work.is_completed()

    def wait(self, *timeout):
        self._work.wait(*timeout)
        if self._tensor is not None:
            self._tensor.copy_(self._staged, non_blocking=True)
            self._tensor = self._staged = None
        return True


def all_reduce(group, usual, tensors, *options):
    tensor = tensors[0] if isinstance(tensors, list) else tensors
    backend = group._get_backend(tensor.device) if isinstance(group, dist.ProcessGroup) else group
    if tensor.is_cuda and isinstance(backend, dist.ProcessGroupGloo):
        return StagedAllReduce(tensor, lambda staged: backend.allreduce([staged], *options))
    return usual(group, tensors, *options)


def install(uuids):
    ProcessGroupNCCL.gpu_uuids = uuids
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    for owner in (dist.ProcessGroup, dist.ProcessGroupGloo):
        owner.allreduce = partialmethod(all_reduce, owner.allreduce)
