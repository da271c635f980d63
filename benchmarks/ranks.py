"""Runs a function on real CPU ranks, and reads a process's memory."""

import ctypes
import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def emulate_bf16_in_fp32() -> None:
    """Where the CPU has no bf16, gives torch a matmul as fast as ours, so that no ratio rests on its slow one."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.bf16 import emulate_bf16_matmul

    emulate_bf16_matmul()


def on_ranks(size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's JSON result of `function(*args)`, called in a new process inside a Gloo process group."""
    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, folder, function, args), nprocs=size)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(size)]


def resident_mib(field: str = "VmRSS") -> float:
    """Now; `VmHWM` is the peak."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1024


def restart_peak() -> None:
    """Gives freed memory back, and measures the peak from here."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _rank(rank: int, size: int, folder: str, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    Path(folder, str(rank)).write_text(json.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()
