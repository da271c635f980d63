"""A worker's side of the exchange: names, handles and the record."""

import hashlib
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from phalanx.distributed.journal import NamedOperation, type_name
from phalanx.errors import Error, UsageError, warn
from phalanx.ps import values
from phalanx.ps.connection import Member
from phalanx.ps.deadlock import PATIENCE_SECONDS
from phalanx.ps.environment import Tuning, idle_variables
from phalanx.ps.progress_thread import PushRequest, Ticket
from phalanx.ps.rank_info import seat_worker
from phalanx.record import recorder
from phalanx.record.recorder import OUTSIDE
from phalanx.runtime.device import Copy

Operation = Literal["sum", "average", "broadcast"]
_SECONDS_A_PART, _LEAST_BYTES, _TRIAL_BYTES = 0.005, 1 << 16, 1 << 18


@dataclass(eq=False)
class Pending:
    session: "Session"
    job: PushRequest
    record: NamedOperation
    like: Tensor
    is_in_place: bool
    divisor: int  # of integers, which travel as sums

    def is_done(self) -> bool:
        return self.job.done.is_set()

    def result(self) -> Tensor | None:
        """Waits, and may be called once. None if no worker had a value."""
        self.session.wait_for(self)
        if not self.job.has_values:
            return None
        if self.divisor > 1:
            self.job.target.floor_divide_(self.divisor)
        found = values.unflatten(self.job.target.to(self.like.device, non_blocking=True), self.like)
        if self.is_in_place and found.data_ptr() != self.like.data_ptr():
            self.like.data.copy_(found)
        return self.like if self.is_in_place else found.data


class Session:
    def __init__(self) -> None:
        tuning = Tuning.read()
        self.member = Member(seat_worker(tuning.timeout), tuning)
        self.seat, self.is_open = self.member.seat, True
        self._counts = Counter[str]()
        self._rounds = Counter[str]()
        self._forms: dict[str, str] = {}
        self._unclaimed: dict[str, Pending] = {}
        self._stager = ThreadPoolExecutor(1, "phalanx-stager")
        if self.seat.size > 1 and tuning.part_bytes > _LEAST_BYTES:
            self._fit_parts_to_links(tuning.part_bytes)
        recorder.note("do", OUTSIDE)
        if self.seat.local_rank == 0 and (idle := idle_variables()):
            warn(idle)

    def count(self, what: str) -> int:
        """Numbers, from 1, what every worker makes or does equally often."""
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
        remark: str = "",
    ) -> Pending:
        """A tensor that `is_absent` only lends its type and shape. The `remark` too must be equal on all workers."""
        kind = "broadcast" if operation == "broadcast" else "push_pull"
        label = _fit(ascii(name)) if name else "a tensor without a name"
        if not self.is_open:
            raise UsageError(f"{kind} of {label} belongs to a job that this process has left, by shutdown() or a fork")
        values.require_dense(tensor, f"{kind} of {label}")
        line = hashlib.blake2b(f"{kind} {name or ''}".encode(errors="surrogatepass"), digest_size=8).hexdigest()
        self._rounds[line] += 1
        dtype = values.travelling_type(tensor.dtype, is_summed=kind == "push_pull")
        shape = f"{type_name(tensor.dtype)} {list(tensor.shape)}"
        form = _fit(f"{'an' if operation == 'average' else 'a'} {operation} of {shape}{remark}")
        is_average = operation == "average"
        ticket = Ticket(f"{line}:{self._rounds[line]}", label, form, type_name(dtype), is_average, float(priority))
        record = NamedOperation(line, self._rounds[line], self.seat.workers, kind, tensor, f"{kind} of {label}{remark}")
        if name and kind == "push_pull" and self._forms.setdefault(line, shape) != shape:
            reason = f"{label} was {self._forms[line]} before, and rank {self.seat.rank} now has {shape}"
            self.member.progress_thread.spoil(ticket.key, f"{reason}; a name keeps its type and shape, so use another")

        flat = values.flatten(tensor, dtype)
        source, copy = (None, None) if is_absent and not flat.is_cpu else values.to_host(flat)
        is_ours = source is not None and (in_place or source.data_ptr() != tensor.data_ptr())
        target = source if is_ours else torch.empty_like(flat, device="cpu", pin_memory=flat.is_cuda)
        assert target is not None
        parts = self.member.routes.cut(line, flat.numel(), dtype.itemsize)
        job = PushRequest(ticket, None if is_absent else source, target, dict(enumerate(parts)))
        if copy:
            self._stager.submit(self._push_after, copy, flat, job)
        else:
            self.member.progress_thread.push(job)
        divisor = self.seat.workers if is_average and not dtype.is_floating_point else 1
        self._unclaimed[ticket.key] = Pending(self, job, record, tensor, in_place, divisor)
        return self._unclaimed[ticket.key]

    def wait_for(self, pending: Pending) -> None:
        def wait() -> None:
            while not pending.job.done.wait(PATIENCE_SECONDS):
                if self.member.board and (reason := self.member.board.post(pending.job.ticket, self._has_pushed)):
                    self.member.progress_thread.spoil(pending.job.ticket.key, reason)
            if pending.job.error:
                raise pending.job.error

        if self._unclaimed.pop(pending.job.ticket.key, None):
            pending.record.wait(self.member.timeout, wait)
        else:
            wait()

    def close(self, *, is_exit: bool = False) -> None:
        """Other workers may need this one for the tensors that it has pushed, so it waits for those."""
        self.is_open = False
        uncaught = getattr(sys, "last_value", None) if is_exit else None
        failure = f"rank {self.seat.rank} failed with {uncaught!r:.200}" if uncaught else None
        try:
            for pending in [] if failure else list(self._unclaimed.values()):
                self.wait_for(pending)
        except Error as error:
            warn(f"a result that rank {self.seat.rank} never asked for did not come: {error}")
        finally:
            self._stager.shutdown()
            self.member.leave(self.member.progress_thread.broken or failure)

    def _fit_parts_to_links(self, most_bytes: int) -> None:
        """Each part takes work, but nothing comes back until a first one has arrived."""
        routes = self.member.routes

        def average(tensor: Tensor, name: str) -> Any:
            return self.submit(tensor, f"{name} of the links' speed", "average", in_place=True).result()

        routes.resize(_TRIAL_BYTES)
        trial = torch.zeros(len(routes.shares) * _TRIAL_BYTES // 4, dtype=torch.float32, device="cpu")
        average(trial[:1], "the start of a trial")
        start = time.monotonic()
        average(trial, "a trial")
        seconds = average(trial.new_tensor(time.monotonic() - start), "the result of a trial").item()
        bytes_a_second = 2 * trial.nbytes / seconds  # it went there and back
        routes.resize(min(max(int(bytes_a_second * _SECONDS_A_PART), _LEAST_BYTES), most_bytes))

    def _has_pushed(self, key: str) -> bool:
        line, _, number = key.partition(":")
        return self._rounds[line] >= int(number)

    def _push_after(self, copy: Copy, _source: Tensor, job: PushRequest) -> None:
        """The source on the GPU is held until its copy has ended."""
        try:
            copy.finish()
        except RuntimeError as error:
            reason = f"rank {self.seat.rank} could not read {job.ticket.label}: {error}"
            self.member.progress_thread.spoil(job.ticket.key, reason)
        self.member.progress_thread.push(job)


def _fit(text: str) -> str:
    """For a message's header."""
    return text if len(text) <= 100 else f"{text[:48]}...{text[-48:]}"
