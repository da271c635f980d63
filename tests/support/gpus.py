"""Runs a function on CUDA ranks: one alone, several that share a GPU over Gloo, or several on NCCL."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from phalanx.distributed import connection
from support.ranks import run_ranks

BACKENDS = ("alone", "gloo", "nccl")
CORE_ON_NCCL = pytest.param("nccl", marks=pytest.mark.gpu_core)


def on_gpus(link, function, *args, ranks=2, **kwargs):
    return run_ranks(1 if link == "alone" else ranks, on_backend, link, function, args, kwargs)


def on_backend(link, function, args, kwargs):
    if link != "nccl":
        os.environ["LOCAL_RANK"] = "0"
    elif torch.cuda.device_count() < dist.get_world_size():
        # NCCL refuses two ranks on one GPU of one node, so each poses as a node, and they talk over loopback.
        os.environ.update(NCCL_HOSTID=f"host{dist.get_rank()}", NCCL_IB_DISABLE="1", NCCL_MAX_NCHANNELS="2")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.backends.cudnn.allow_tf32 = False
    made, usual = [], connection.NcclTransport
    with mock.patch.object(connection, "NcclTransport", lambda *given: made.append(None) or usual(*given)):
        result = function(*args, **kwargs)
    assert bool(made) == (link == "nccl")
    return result
