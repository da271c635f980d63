"""Ends torch's process groups, when an engine closes and when the process exits.

NCCL's destroy flushes what peers still need, but it waits for the other ranks of the node. Its abort drops the work in
flight, and can block too. Torch would give either as long as the group's timeout.

Invariant: a rank that is failing never destroys a group, and waits for an abort only briefly.
"""

import atexit
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

import torch.distributed as dist

from phalanx.distributed.group import Group
from phalanx.record import exits, recorder

_FLUSH_SECONDS = 1.0  # for the operations that a failing rank has already issued
_ABORT_SECONDS = 2  # including that flush

_communicators: list["Communicator"] = []  # those still open, oldest first
_aborts: dict[threading.Thread, float] = {}  # with their deadlines
_host_groups: WeakSet[Group] = WeakSet()
_default_groups: WeakSet[dist.ProcessGroup] = WeakSet()  # started by Phalanx; a script ends its own


class Communicator:
    """The lifetime of one NCCL process group. One that is still open when the process exits is ended then."""

    def __init__(self, group: dist.ProcessGroup, is_idle: Callable[[], bool]) -> None:
        """`is_idle` says whether the GPU has finished all that this rank has issued on the group."""
        self._group, self._is_idle = group, is_idle
        _communicators.append(self)
        exits.note_exit_codes()
        prepare_exit()

    def destroy(self) -> None:
        """Collective. Completes the operations in flight."""
        if self._take():
            dist.destroy_process_group(self._group)
            if not (_communicators or _aborts or has_started_default_group()):
                exits.stop_noting_exit_codes()

    def start_abort(self) -> None:
        """Aborts on a thread of its own, since one abort can wait for another group's until that is aborted too."""
        if self._take():
            _start(self._abort)

    def _abort(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        with suppress(RuntimeError):  # after a CUDA error, every query fails
            while not self._is_idle() and time.monotonic() < deadline:
                time.sleep(0.01)
        _abort(self._group)

    def _take(self) -> bool:
        """Whether it is still to be ended. The script may have destroyed all groups itself."""
        if self not in _communicators:
            return False
        _communicators.remove(self)
        return self._group in dist.distributed_c10d._world.pg_map


def await_aborts() -> bool:
    """Waits briefly for the aborts under way, and returns whether all have ended."""
    for thread, deadline in list(_aborts.items()):
        thread.join(max(deadline - time.monotonic(), 0))
        if not thread.is_alive():
            del _aborts[thread]
    return not _aborts


def end_default_group_at_exit() -> None:
    assert dist.group.WORLD is not None
    _default_groups.add(dist.group.WORLD)
    if dist.get_world_size() > 1:
        exits.note_exit_codes()
    prepare_exit()


def has_started_default_group() -> bool:
    return dist.is_initialized() and dist.group.WORLD in _default_groups


def close_before_exit_waits(host: Group) -> None:
    """Closes a group early at exit, so that a peer that goes on fails at its next engine call and does not wait."""
    _host_groups.add(host)


def prepare_exit() -> None:
    """Registers the exit handler. It must precede the watchdog's, since handlers run in reverse."""
    _register(os.getpid())


@functools.cache
def _register(pid: int) -> None:
    atexit.register(_leave, pid)


def _leave(pid: int) -> None:
    if os.getpid() != pid:  # a forked child has none of the groups' threads
        return
    if _communicators:
        for host in list(_host_groups):
            host.close()
    if not exits.is_failing():
        _destroy_all()
    elif not _abort_all():
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(recorder.exit_code or 1)  # unloading CUDA may wait for the same kernels as the abort


def _destroy_all() -> None:
    with suppress(RuntimeError):
        for communicator in _communicators[::-1]:
            communicator.destroy()
        if await_aborts() and dist.group.WORLD in _default_groups:
            dist.destroy_process_group()


def _abort_all() -> bool:
    """Returns whether the aborts have ended."""
    for communicator in _communicators[::-1]:
        communicator.start_abort()
    if await_aborts() and dist.group.WORLD in _default_groups:
        _start(functools.partial(_abort, None))  # with any NCCL group that the script has added
    return await_aborts()


def _start(abort: Callable[[], None]) -> None:
    thread = threading.Thread(target=abort, name="phalanx-abort", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some releases of Python 3.12 start no thread in an exit handler
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_ABORT_SECONDS)
        abort()
        signal.alarm(0)
    else:
        _aborts[thread] = time.monotonic() + _ABORT_SECONDS


def _abort(group: dist.ProcessGroup | None) -> None:
    with suppress(RuntimeError):
        dist.distributed_c10d._abort_process_group(group)
