"""Runs a function on several real processes, forked from a server that has imported what they need."""

import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a process that has looked for GPUs cannot fork
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
if hasattr(os, "SCHED_BATCH"):  # with few cores, Gloo's threads preempt each other, which slows every collective
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preload"])


def start_fork_server():
    """Starts the server unless it is running. Every rank inherits the environment of this moment."""
    # Before Python 3.12.8, the server ignores this process's `sys.path`.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()


class Died:
    """The result of a rank that ended without returning."""

    def __init__(self, exit_code):
        self.exit_code = exit_code


def save_coverage():
    """Saves coverage.py's data now, since a rank is killed once it has answered and runs no exit handler."""
    if "coverage" in sys.modules and (measuring := sys.modules["coverage"].Coverage.current()):
        measuring.save()


def _main(rank, size, folder, env, pipe, function, args, kwargs):
    os.environ.update(env, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
        outcome = (True, function(*args, **kwargs))
    except BaseException:
        outcome = (False, traceback.format_exc())
    save_coverage()
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    pipe.send_bytes(buffer.getvalue())
    pipe.poll(None)  # stay alive until every rank has answered, so that none sees a peer vanish


def run_ranks(size, function, *args, env=None, limit=120, may_die=False, **kwargs):
    """Returns each rank's result of `function(*args, **kwargs)`, called inside a Gloo process group."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as folder:
        ranks, processes = {}, []
        try:
            for rank in range(size):
                ours, theirs = CONTEXT.Pipe()
                process = CONTEXT.Process(
                    target=_main, args=(rank, size, folder, env or {}, theirs, function, args, kwargs)
                )
                process.start()
                theirs.close()
                processes.append(process)
                ranks[ours] = rank
            return _collect(ranks, processes, time.monotonic() + limit, may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(ranks, processes, deadline, may_die):
    results = {}
    while waiting := [pipe for pipe, rank in ranks.items() if rank not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {[ranks[pipe] for pipe in waiting]} did not finish in time"
        for pipe in ready:
            rank = ranks[pipe]
            try:
                succeeded, results[rank] = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
            except EOFError:
                processes[rank].join()
                succeeded, results[rank] = may_die, Died(processes[rank].exitcode)
                assert succeeded, f"rank {rank} died with exit code {processes[rank].exitcode}"
            assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    return [results[rank] for rank in range(len(processes))]
