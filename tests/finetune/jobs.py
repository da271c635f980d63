"""Runs `phalanx train` on forked ranks: several jobs in turn, or one with real exit codes and signals."""

import contextlib
import ctypes
import functools
import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from finetune import tiny

from phalanx.cli import main
from phalanx.cli.rank import run_job
from phalanx.engine import Engine, EngineInternals
from phalanx.record.exits import SAVING_THREAD
from phalanx.runtime import rng
from support.ranks import CONTEXT, run_ranks

LIMIT = 120


def rank_runs(*jobs):
    """Returns each job's exit code and what this rank printed."""
    outcomes = []
    for path, *overrides in jobs:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            outcomes.append((run_job(path, overrides), out.getvalue(), err.getvalue()))
        assert not rng._in_use, "the job has left its engine open"
    return outcomes


def finish(ranks, *jobs):
    first, *others = run_ranks(ranks, rank_runs, *jobs)
    assert [(code, err) for code, _, err in first] == [(0, "")] * len(jobs), first
    assert others == [[(0, "", "")] * len(jobs)] * (ranks - 1)
    return [out for _, out, _ in first]


class Outcome(NamedTuple):
    codes: list
    out: str
    err: str


class Running:
    """A job that runs in the background. Each rank calls the functions in `first` before the command."""

    def __init__(self, *arguments, ranks=2, first=()):
        self._scratch = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._scratch.name, name) for name in ("out", "err"))
        self._out.touch()
        self._err.touch()
        self.processes = self._start([str(argument) for argument in arguments], ranks, first)

    def _start(self, arguments, ranks, first):
        common = (ranks, self._scratch.name, arguments, first)
        processes = [CONTEXT.Process(target=_rank, args=(rank, *common)) for rank in range(ranks)]
        for process in processes:
            process.start()
        return processes

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    @property
    def out(self):
        return self._out.read_text()

    def wait_for(self, condition):
        """Waits until `condition()` holds. Returns False if the job ends first."""
        deadline = time.monotonic() + LIMIT
        while not condition():
            if None not in self.codes:
                return False
            assert time.monotonic() < deadline, f"the job hangs after:\n{self.out}{self._err.read_text()}"
            time.sleep(0.002)
        return True

    def wait(self):
        self.wait_for(lambda: False)
        return Outcome(self.codes, self.out, self._err.read_text())

    def kill(self):
        for process in self.processes:
            process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self._scratch.cleanup()


def _rank(rank, size, scratch, arguments, first):
    for number, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(f"{scratch}/{name}", os.O_WRONLY | os.O_APPEND), number)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    for function in first:
        function()
    dist.init_process_group("gloo", store=dist.FileStore(f"{scratch}/store", size), rank=rank, world_size=size)
    sys.argv = ["phalanx", "train", *arguments]
    main()


def run(*arguments, code=0, **options):
    with Running(*arguments, **options) as job:
        outcome = job.wait()
    assert code is None or set(outcome.codes) == {code}, outcome
    return outcome


def before_call(method, nth, action, rank=None):
    """Calls `action`, or raises it if it is a signal, before the engine's nth call of `method` on one rank or all.

    At each call a save that is in flight ends first, so that it is certain which checkpoints there are.
    """
    owner = EngineInternals if method == "export" else Engine
    usual, calls = getattr(owner, method), iter(range(1, sys.maxsize))

    def counting(*arguments, **keywords):
        for thread in threading.enumerate():
            if thread.name == SAVING_THREAD:
                thread.join()
        if next(calls) == nth and rank in (None, dist.get_rank()):
            if isinstance(action, signal.Signals):
                signal.raise_signal(action)
            else:
                action()
        return usual(*arguments, **keywords)

    setattr(owner, method, counting)


def results(folder):
    """Returns the metrics and a hash of the weights, which must not depend on how often a job was stopped."""
    timed = ("seconds", "tflops", "peak_memory_bytes")
    metrics = [{key: line[key] for key in line if key not in timed} for line in tiny.read_metrics(folder)]
    [weights] = (folder / "model").glob("*.safetensors")
    return metrics, hashlib.sha256(weights.read_bytes()).hexdigest()


def saved_steps(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob("checkpoints/[0-9]*"))]


class SmallDisk:
    """A tmpfs on `folder`, in namespaces of its own. A rank sees it after `enter`, and this process at `outside`."""

    def __init__(self, folder, size):
        folder.mkdir()
        script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && read line'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.is_mounted = bool(self._holder.stdout.readline())
        self.outside = Path(f"/proc/{self._holder.pid}/root{folder}")
        self.enter = functools.partial(_enter, self._holder.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


def _enter(pid):
    libc = ctypes.CDLL(None)
    for kind in ("user", "mnt"):
        assert libc.setns(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY), 0) == 0


def use_temporary(folder):
    """Makes `folder` the folder for temporary files."""
    tempfile.tempdir = str(folder)


def fill(disk, but=0):
    """Takes all but some bytes of a disk's free space, as another user might."""
    with open(disk / "ballast", "ab") as file, contextlib.suppress(OSError):
        os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(disk).free - but)
