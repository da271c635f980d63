"""Lets DistributedDataParallel run on the simulated NCCL, whose operations give no futures."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def average(group, bucket):
    """All-reduces a bucket. The current stream waits for it, so the future may be complete at once."""
    gradients, future = bucket.buffer().div_(group.size()), torch.futures.Future()
    dist.all_reduce(gradients, group=group)
    future.set_result(gradients)
    return future


def before_first_forward(model, usual=DistributedDataParallel._lazy_init):
    if model.device_type == "cuda" and "nccl" in dist.get_backend(model.process_group) and not model._comm_hooks:
        model.register_comm_hook(model.process_group, average)
    if model.device_type == "cuda":  # A CPU build has no CUDA timer for DDP's statistics.
        model.logger = mock.Mock(wraps=model.logger, set_runtime_stats_and_log=lambda: None)
    usual(model)


def install():
    DistributedDataParallel._lazy_init = before_first_forward
