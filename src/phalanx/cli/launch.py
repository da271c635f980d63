"""Starts the ranks of a single-host job on torch's elastic agent, reachable on loopback only."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from phalanx.errors import ConfigError
from phalanx.finetune.signals import FIRST_WORD, INSISTED, UNFINISHED, Listener, tell

LOOPBACK = "127.0.0.1"
REFUSED = 2  # the exit code that follows a message about a setting, the data or output_dir


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def refuse_second_launch(what: str, remedy: str) -> None:
    if is_rank():
        raise ConfigError(
            f"{what} would start a job inside each rank of another (RANK and WORLD_SIZE are set); {remedy}"
        )


def rank_environment(ranks: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        # glibc otherwise returns each large tensor to the kernel, and every step pays its page faults again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
    }
    interface = "lo0" if sys.platform == "darwin" else "lo"
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def launch(arguments: Sequence[str], ranks: int, *, is_job: bool = False) -> int:
    """Runs `python *arguments` on each rank, and returns the job's exit code.

    `is_job` says that the ranks are those of `phalanx train`, which give the reason for a refusal or a stop themselves.
    """
    received: list[signal.Signals] = []
    with contextlib.closing(Listener(received.append, lambda: received.append(signal.SIGKILL))):
        os.environ.update(rank_environment(ranks))
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # which the agent's own handler would undo
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT" if under_nohup else "SIGQUIT,SIGHUP"
        os.environ[FIRST_WORD] = first_word = os.path.join(_scratch_folder(), f"phalanx-{uuid.uuid4().hex}")
        try:
            return _supervise(arguments, ranks, received, is_job=is_job)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(first_word)


def _scratch_folder() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # none can be written
        return os.devnull


def _supervise(arguments: Sequence[str], ranks: int, received: list[signal.Signals], *, is_job: bool) -> int:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    from phalanx.cli.agent import PatientAgent

    logging.disable(logging.ERROR)  # the agent narrates each signal that it sends
    # A store opens its own socket on every interface. Given one that is bound, it keeps it, so no other job can take
    # the port in between; the agent's store then shares this one's server.
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    tether = ("-I", "-S", str(Path(__file__).with_name("tether.py")), str(os.getpid()))
    spec = WorkerSpec(
        role="rank",
        local_world_size=ranks,
        rdzv_handler=StaticTCPRendezvous(LOOPBACK, store.port, 0, 1, uuid.uuid4().hex, timeout=600),
        entrypoint=sys.executable,
        args=(*tether, "-u", *(argument.replace("$", "$$") for argument in arguments)),  # the agent expands $
        max_restarts=0,
        monitor_interval=0.05,
    )
    agent = PatientAgent(spec, received, is_job=is_job)
    try:
        codes = {rank: failure.exitcode for rank, failure in agent.run().failures.items()}
    except SignalException as stop:
        tell(f"stopped by {stop.sigval.name}")
        return 128 + stop.sigval
    finally:
        # Each rank leads a process group. The agent leaves alone the children of a rank that has already ended.
        for worker in agent.get_worker_group().workers:
            if worker.id:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.id, signal.SIGKILL)
    if agent.job_has_stopped:
        return UNFINISHED
    if failures := {rank: code for rank, code in codes.items() if not agent.is_orderly(code)}:
        return _report(failures, REFUSED if is_job else None)
    if set(codes.values()) <= {UNFINISHED}:
        return UNFINISHED if codes else 0
    insisted = signal.SIGKILL in received
    tell(INSISTED if insisted else f"stopped by {received[0].name}")
    return 128 + (signal.SIGINT if insisted else received[0])


def _report(failures: dict[int, int], explained: int | None) -> int:
    """`failures` are in the order seen, and end with the ranks that the agent itself stopped with SIGTERM."""
    causes = [(rank, code) for rank, code in failures.items() if code != -signal.SIGTERM] or [*failures.items()][:1]
    if unexplained := [f"rank {rank} {_ending(code)}" for rank, code in causes if code != explained]:
        tell("; ".join(unexplained))
    code = causes[0][1]
    return code if code > 0 else 128 - code


def _ending(code: int) -> str:
    if code > 0:
        return f"failed with exit code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (" (often for lack of memory)" if -code == signal.SIGKILL else "")
