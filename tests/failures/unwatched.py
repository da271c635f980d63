"""Forked ranks that no launcher watches, as under plain `srun`. Each ends as Python would end it."""

import atexit
import os
import sys
import threading
import time
from contextlib import contextmanager

import torch.distributed as dist

from support.ranks import CONTEXT

LIMIT = 90


def _rank(rank, size, folder, env, function, arguments):
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(env, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    if size > 1:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    atexit._clear()
    code = 0
    try:
        function(*arguments)
    except SystemExit as end:
        code = end.code or 0
    except Exception:
        sys.last_value = sys.exception()
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)


class UnwatchedJob:
    def __init__(self, folder, processes):
        self._log, self.processes = folder / "log", processes

    @property
    def said(self):
        return self._log.read_text()

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    def wait_for(self, condition):
        deadline = time.monotonic() + LIMIT
        while not condition():
            assert time.monotonic() < deadline, self.said
            time.sleep(0.02)

    def wait(self, but=()):
        self.wait_for(lambda: all(code is not None or rank in but for rank, code in enumerate(self.codes)))
        return self.codes

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


@contextmanager
def unwatched(size, folder, function, *arguments, env=None):
    (folder / "log").touch()
    common = (size, folder, env or {}, function, arguments)
    job = UnwatchedJob(folder, [CONTEXT.Process(target=_rank, args=(rank, *common)) for rank in range(size)])
    for process in job.processes:
        process.start()
    try:
        yield job
    finally:
        job.kill()
