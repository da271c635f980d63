"""Holds the process's one session, and implements the operations on single tensors."""

import atexit
import itertools
import multiprocessing.util
import os
from typing import Any, NoReturn

import torch
from torch import Tensor

from phalanx.errors import UsageError
from phalanx.ps.compression import Compression, Compressor
from phalanx.ps.rank_info import RankInfo
from phalanx.ps.session import PendingResult, Session
from phalanx.ps.values import require_dense

_session: Session | None = None
_info: RankInfo | None = None  # outlasts the session
_handles: dict[int, PendingResult] = {}
_numbers = itertools.count(1)


def init(lazy: bool = True) -> None:
    """Joins the job, once all its processes have come. `lazy` has no effect."""
    global _session, _info
    if not _session:
        if _info and _info.store:
            raise UsageError("phalanx.ps.init() cannot follow shutdown() in this job, whose other processes have left")
        _session = Session()
        _info = _session.info
        atexit.register(_close, is_exit=True)
        if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) != "spawn":
            multiprocessing.util.Finalize(None, _close, kwargs={"is_exit": True}, exitpriority=0)  # a fork skips atexit


def shutdown() -> None:
    """Leaves the job. A process that exits does so by itself."""
    _close(is_exit=False)
    atexit.unregister(_close)


def rank() -> int:
    return _rank_info().rank


def size() -> int:
    """Returns the number of workers."""
    return _rank_info().workers


def local_rank() -> int:
    return _rank_info().local_rank


def local_size() -> int:
    return _rank_info().local_size


def declare(name: str) -> int:
    """Does nothing, since a tensor's route follows from its name."""
    _require_name(name, "declare")
    return 0


def suspend() -> NoReturn:
    raise UsageError("suspend() is not supported; `phalanx run --max-restarts` goes on with fewer nodes")


def resume(*arguments: Any, **options: Any) -> NoReturn:
    raise UsageError("resume() is not supported; `phalanx run --max-restarts` goes on with fewer nodes")


def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: float = 0,
    compression: Compressor = Compression.none,
) -> Tensor:
    """Returns the average or the sum over all workers, as a new tensor through which gradients flow.

    An average of integers is rounded down. A higher `priority` is sent first; `version` has no effect.
    """
    _require_name(name, "push_pull")
    require_dense(tensor, f"push_pull of {name!r}")
    compressed, context = compression.compress(tensor)
    return compression.decompress(_PushPull.apply(compressed, average, name, priority), context)


def push_pull_inplace(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: float = 0
) -> Tensor:
    _start(tensor, average, name, priority, in_place=True).result()
    return tensor


def push_pull_async(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: float = 0
) -> int:
    """Starts a `push_pull`, and returns a handle for `poll` and `synchronize`. Unnamed tensors match in call order."""
    require_dense(tensor, "push_pull_async")
    return _handle(_start(tensor.detach().clone(), average, name, priority, in_place=True))


def push_pull_async_inplace(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: float = 0
) -> int:
    """Like `push_pull_async`, but in place. The tensor must not be changed before `synchronize`."""
    return _handle(_start(tensor, average, name, priority, in_place=True))


def poll(handle: int) -> bool:
    """Returns whether `synchronize` would return at once."""
    return handle not in _handles or _handles[handle].is_done()


def synchronize(handle: int) -> Tensor | None:
    """Waits for the result. A handle gives it once, and None after that."""
    if not isinstance(handle, int):
        raise UsageError(f"synchronize needs the handle of an async push_pull, not {type(handle).__name__}")
    return _handles.pop(handle).result() if handle in _handles else None


def current_session() -> Session:
    if not _session:
        raise UsageError("phalanx.ps is not running in this process; call phalanx.ps.init() first")
    return _session


class _PushPull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, average: bool, name: str, priority: float) -> Tensor | None:
        ctx.details = average, f"the gradient of {name}", priority
        return _start(tensor, average, name, priority, in_place=False).result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _PushPull.apply(gradient, *ctx.details), None, None, None


def _start(tensor: Tensor, average: bool, name: str | None, priority: float, *, in_place: bool) -> PendingResult:
    if name is not None:
        _require_name(name, "push_pull")
    return current_session().submit(tensor, name, "average" if average else "sum", in_place=in_place, priority=priority)


def _handle(pending: PendingResult) -> int:
    handle = next(_numbers)
    _handles[handle] = pending
    return handle


def _require_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise UsageError(f'{what} needs a name, as in name="loss", not {name!r}')


def _rank_info() -> RankInfo:
    return _info or current_session().info


def _close(*, is_exit: bool) -> None:
    global _session
    session, _session = _session, None
    if session:
        session.close(is_exit=is_exit)


def _forget() -> None:
    """Drops the session in a forked child, which has none of its threads."""
    global _session
    if _session:
        _session.is_open, _session = False, None


os.register_at_fork(after_in_child=_forget)
