"""A worker's side of an exchange: it names and records a tensor, submits it, and waits for the result."""

import hashlib
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from phalanx.distributed.journal import NamedOperation, type_name
from phalanx.errors import Error, UsageError, warn
from phalanx.ps import values
from phalanx.ps.connection import Connection
from phalanx.ps.deadlock import CHECK_SECONDS
from phalanx.ps.environment import PsSettings, ignored_variables
from phalanx.ps.progress_thread import PushRequest, TensorMeta
from phalanx.ps.rank_info import locate_worker
from phalanx.record import recorder
from phalanx.record.recorder import OUTSIDE
from phalanx.runtime.device import Copy

Operation = Literal["sum", "average", "broadcast"]
_SECONDS_PER_PART, _MIN_PART_BYTES, _TRIAL_BYTES = 0.005, 1 << 16, 1 << 18


@dataclass(eq=False)
class PendingResult:
    session: "Session"
    request: PushRequest
    record: NamedOperation
    like: Tensor
    is_in_place: bool
    divisor: int  # of integers, which are sent as sums

    def is_done(self) -> bool:
        return self.request.future.done()

    def result(self) -> Tensor | None:
        """Waits for the result, which is None if no worker had a value. It may be called only once."""
        self.session.wait_for(self)
        if not self.request.has_values:
            return None
        if self.divisor > 1:
            self.request.target.floor_divide_(self.divisor)
        found = values.unflatten(self.request.target.to(self.like.device, non_blocking=True), self.like)
        if self.is_in_place and found.data_ptr() != self.like.data_ptr():
            self.like.data.copy_(found)
        return self.like if self.is_in_place else found.data


class Session:
    def __init__(self) -> None:
        settings = PsSettings.read()
        self.connection = Connection(locate_worker(settings.timeout), settings)
        self.info, self.is_open = self.connection.info, True
        self._progress = self.connection.progress_thread
        self._counts = Counter[str]()
        self._uses = Counter[str]()
        self._shapes: dict[str, str] = {}
        self._unclaimed: dict[str, PendingResult] = {}
        self._copy_thread = ThreadPoolExecutor(1, "phalanx-copy")
        if self.info.size > 1 and settings.part_bytes > _MIN_PART_BYTES:
            self._fit_parts_to_links(settings.part_bytes)
        recorder.note("do", OUTSIDE)
        if self.info.local_rank == 0 and (ignored := ignored_variables()):
            warn(ignored)

    def count(self, what: str) -> int:
        """Counts, from 1, something that every worker does equally often."""
        self._counts[what] += 1
        return self._counts[what]

    def submit(
        self,
        tensor: Tensor,
        name: str | None,
        operation: Operation,
        *,
        in_place: bool = False,
        is_absent: bool = False,
        priority: float = 0,
        suffix: str = "",
    ) -> PendingResult:
        """Starts an exchange. A tensor that `is_absent` adds no values, and only gives its dtype and shape.

        `suffix` is added to the operation's description, and must be equal on all workers.
        """
        kind = "broadcast" if operation == "broadcast" else "push_pull"
        label = _shorten(ascii(name)) if name else "a tensor without a name"
        if not self.is_open:
            raise UsageError(f"{kind} of {label} belongs to a job that this process has left, by shutdown() or a fork")
        values.require_dense(tensor, f"{kind} of {label}")
        name_hash = hashlib.blake2b(f"{kind} {name or ''}".encode(errors="surrogatepass"), digest_size=8).hexdigest()
        self._uses[name_hash] += 1
        use = self._uses[name_hash]
        dtype = values.wire_dtype(tensor.dtype, is_summed=kind == "push_pull")
        shape = f"{type_name(tensor.dtype)} {list(tensor.shape)}"
        is_average = operation == "average"
        signature = _shorten(f"{'an' if is_average else 'a'} {operation} of {shape}{suffix}")
        meta = TensorMeta(f"{name_hash}:{use}", label, signature, type_name(dtype), is_average, float(priority))
        record = NamedOperation(name_hash, use, self.info.workers, kind, tensor, f"{kind} of {label}{suffix}")
        if name and kind == "push_pull" and self._shapes.setdefault(name_hash, shape) != shape:
            reason = f"{label} was {self._shapes[name_hash]} before, and rank {self.info.rank} now has {shape}"
            self._progress.fail_tensor(meta.key, f"{reason}; a name keeps its type and shape, so use another")

        flat = values.flatten(tensor, dtype)
        source, copy = (None, None) if is_absent and not flat.is_cpu else values.to_cpu(flat)
        is_ours = source is not None and (in_place or source.data_ptr() != tensor.data_ptr())
        target = source if is_ours else torch.empty_like(flat, device="cpu", pin_memory=flat.is_cuda)
        assert target is not None
        parts = self.connection.routes.split(name_hash, flat.numel(), dtype.itemsize)
        request = PushRequest(meta, None if is_absent else source, target, dict(enumerate(parts)))
        if copy:
            self._copy_thread.submit(self._push_after, copy, flat, request)
        else:
            self._progress.push(request)
        divisor = self.info.workers if is_average and not dtype.is_floating_point else 1
        self._unclaimed[meta.key] = PendingResult(self, request, record, tensor, in_place, divisor)
        return self._unclaimed[meta.key]

    def wait_for(self, pending: PendingResult) -> None:
        meta, future, detector = pending.request.meta, pending.request.future, self.connection.deadlock_detector

        def wait() -> None:
            while True:
                with suppress(TimeoutError):
                    return future.result(CHECK_SECONDS)
                if detector and (reason := detector.check(meta, self._has_pushed)):
                    self._progress.fail_tensor(meta.key, reason)

        if self._unclaimed.pop(meta.key, None):
            pending.record.wait(self.connection.timeout, wait)
        else:
            wait()

    def close(self, *, is_exit: bool = False) -> None:
        """Leaves the job, once the tensors that it has pushed are done: other workers may need it to sum them."""
        self.is_open = False
        uncaught = getattr(sys, "last_value", None) if is_exit else None
        failure = f"rank {self.info.rank} failed with {uncaught!r:.200}" if uncaught else None
        try:
            if not failure:
                for pending in list(self._unclaimed.values()):
                    self.wait_for(pending)
        except Error as error:
            warn(f"a result that rank {self.info.rank} never asked for did not come: {error}")
        finally:
            self._copy_thread.shutdown()
            self.connection.leave(self._progress.failure or failure)

    def _fit_parts_to_links(self, max_bytes: int) -> None:
        """Chooses the part size by the measured bandwidth. Small parts cost overhead, and large ones latency."""
        routes = self.connection.routes

        def average(tensor: Tensor, name: str) -> Any:
            return self.submit(tensor, f"{name} of the links' speed", "average", in_place=True).result()

        routes.resize(_TRIAL_BYTES)
        trial = torch.zeros(len(routes.shares) * _TRIAL_BYTES // 4, dtype=torch.float32, device="cpu")
        average(trial[:1], "the start of a trial")
        start = time.monotonic()
        average(trial, "a trial")
        seconds = average(trial.new_tensor(time.monotonic() - start), "the result of a trial").item()
        bandwidth = 2 * trial.nbytes / seconds  # it went there and back
        routes.resize(min(max(int(bandwidth * _SECONDS_PER_PART), _MIN_PART_BYTES), max_bytes))

    def _has_pushed(self, key: str) -> bool:
        name_hash, _, number = key.partition(":")
        return self._uses[name_hash] >= int(number)

    def _push_after(self, copy: Copy, _source: Tensor, request: PushRequest) -> None:
        """Pushes once the copy to the CPU has ended. `_source` keeps the GPU tensor alive until then."""
        try:
            copy.finish()
        except RuntimeError as error:
            reason = f"rank {self.info.rank} could not read {request.meta.label}: {error}"
            self._progress.fail_tensor(request.meta.key, reason)
        self._progress.push(request)


def _shorten(text: str) -> str:
    """Shortens a text so that it fits in a message's header."""
    return text if len(text) <= 100 else f"{text[:48]}...{text[-48:]}"
