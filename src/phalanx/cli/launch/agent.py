"""One attempt of this host's ranks, on torch's elastic agent.

The stock agent kills ranks 30 s after it passes on a signal, and also 30 s after the first of them exits with 75.
This one has no deadline for ranks that were asked to stop.
"""

import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from phalanx.cli.launch.failure_report import FailureReporter
from phalanx.cli.launch.launcher import REFUSED
from phalanx.cli.launch.rendezvous import Rendezvous
from phalanx.cli.launch.roles import Cast, Crew, crew_for
from phalanx.distributed.group import cause_of
from phalanx.errors import ClusterError
from phalanx.record.folders import WORKER_ENDED
from phalanx.runtime.job_signals import INSISTED, UNFINISHED, tell
from phalanx.runtime.signals import STOP_SIGNALS

_ECHO_SECONDS = 2.0  # ranks that record themselves have this long to fail in their own words, after the first has


@dataclass(frozen=True)
class LaunchSpec:
    work: Sequence[str] | Cast  # Python's arguments, or each process's command
    max_restarts: int
    is_job: bool  # whether the ranks are those of `phalanx train`


class Outcome(NamedTuple):
    code: int
    failed: bool = False
    will_repeat: bool = False


def run_attempt(task: LaunchSpec, rendezvous: Rendezvous, received: list[signal.Signals]) -> Outcome:
    """Passes on whatever is added to `received`."""
    logging.disable(logging.ERROR)  # the agent narrates each signal that it sends
    parent_death = ("-I", "-S", str(Path(__file__).with_name("parent_death.py")), str(os.getpid()))
    crew = crew_for(task.work, rendezvous.offers, rendezvous.number)
    place = rendezvous.address, rendezvous.port, rendezvous.number, len(rendezvous.names)
    spec = WorkerSpec(
        role="rank",
        local_world_size=len(crew.ranks),
        rdzv_handler=StaticTCPRendezvous(*place, rendezvous.attempt, timeout=600),
        entrypoint=sys.executable,
        args=(
            *parent_death,
            "-u",
            *(argument.replace("$", "$$") for argument in crew.arguments),
        ),  # the agent expands $
        max_restarts=task.max_restarts,
        monitor_interval=0.05,
    )
    with contextlib.closing(FailureReporter(rendezvous.attempt, crew.host)) as reporter:
        agent = _Agent(spec, task, crew, rendezvous, reporter, received)
        try:
            agent.run()
        except SignalException as stop:
            tell(f"stopped by {stop.sigval.name}")
            return Outcome(128 + stop.sigval)
        except DistError as error:
            raise ClusterError(f"a host went away before its ranks had started: {cause_of(error)}") from error
        finally:
            agent.kill_all()
    return agent.outcome


class _Agent(LocalElasticAgent):
    def __init__(
        self,
        spec: WorkerSpec,
        task: LaunchSpec,
        crew: Crew,
        rendezvous: Rendezvous,
        reporter: FailureReporter,
        received: list[signal.Signals],
    ) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        self._task, self._rendezvous, self._reporter, self._received = task, rendezvous, reporter, received
        self._remaining_restarts -= rendezvous.restarts  # from which the ranks get TORCHELASTIC_RESTART_COUNT
        self._crew, self._passed_on = crew, 0
        self._codes: dict[int, int] = {}  # in the order seen
        self._failed_at: float | None = None
        self.outcome = Outcome(1)

    def kill_all(self) -> None:
        """Each rank leads a process group. The agent leaves alone the children of a rank that has already ended."""
        for worker in self.get_worker_group().workers:
            if worker.id:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.id, signal.SIGKILL)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        # The ranks inherit the mask, so a signal waits until they listen.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if self._task.is_job else ())
        try:
            return super()._start_workers(worker_group)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        ranks = {rank: context.subprocess_handlers[place].proc for place, rank in enumerate(self._crew.ranks)}
        for number in self._received[self._passed_on :]:
            self._passed_on += 1
            for process in ranks.values():
                process.send_signal(number)  # not to its group: a loader's workers must outlive the save
        had_ended = bool(self._codes)
        self._codes |= {rank: code for rank, process in ranks.items() if (code := process.poll()) is not None}
        if self._crew.has_own_servers and self._codes and not had_ended:
            with contextlib.suppress(RuntimeError):  # servers wait for a script that may never have joined them
                worker_group.store.underlying_store.set(WORKER_ENDED, "")  # type: ignore[attr-defined]
        failures = {rank: code for rank, code in self._codes.items() if not self._is_orderly(code)}
        elsewhere = self._rendezvous.failure_elsewhere()
        if len(self._codes) < len(ranks) and not (self._has_stopped or elsewhere or self._has_lingered(failures)):
            return RunResult(WorkerState.HEALTHY)
        own = {rank: code for rank, code in self._codes.items() if rank in failures or code in (0, UNFINISHED)}
        self._reporter.note(self._crew.size, own, sorted(ranks.keys() - own.keys()), next(iter(self._received), None))
        self.outcome = self._conclude(failures, elsewhere if len(self._codes) < len(ranks) else None)
        if self.outcome.failed:
            self._reporter.silence_ranks()
        if self._reporter.is_alarmed:  # those that are left would not hear SIGTERM
            self.kill_all()
        self._remaining_restarts = 0  # the hosts must meet again first
        return RunResult(WorkerState.FAILED if self.outcome.code else WorkerState.SUCCEEDED)

    @property
    def _has_stopped(self) -> bool:
        """A job's rank exits with 75 only when no rank has anything left to save, or before any has begun."""
        codes = list(self._codes.values())
        if not (self._task.is_job and UNFINISHED in codes):
            return False
        earlier = codes[: codes.index(UNFINISHED)]
        # A backend may abort a rank that loses a peer which has stopped.
        return not any(code < 0 and code != -signal.SIGABRT and not self._is_orderly(code) for code in earlier)

    def _is_orderly(self, code: int) -> bool:
        """Whether a rank has finished, or has stopped as it was asked to."""
        return code in (0, UNFINISHED) or any(code in (-number, 128 + number) for number in self._received)

    def _has_lingered(self, failures: dict[int, int]) -> bool:
        if failures:
            self._failed_at = self._failed_at or time.monotonic()
            return not self._reporter.records or time.monotonic() - self._failed_at > _ECHO_SECONDS
        return False

    def _conclude(self, failures: dict[int, int], elsewhere: tuple[int, str] | None) -> Outcome:
        if self._has_stopped:
            return Outcome(UNFINISHED)
        if self._task.is_job and next(iter(failures.values()), None) == REFUSED:
            return Outcome(REFUSED, failed=True, will_repeat=True)
        if failures:
            return Outcome(self._reporter.report(failures), failed=True, will_repeat=self._reporter.will_repeat)
        if elsewhere:
            tell(elsewhere[1])
            return Outcome(elsewhere[0], failed=True)
        if set(self._codes.values()) <= {0, UNFINISHED}:
            return Outcome(max(self._codes.values()))
        insisted = signal.SIGKILL in self._received
        tell(INSISTED if insisted else f"stopped by {self._received[0].name}")
        return Outcome(128 + (signal.SIGINT if insisted else self._received[0]))

    def _record_worker_events(self, result: RunResult) -> None:
        """For torch's own telemetry, which wants each rank's result."""

    def _exit_barrier(self) -> None:
        """The launchers part by themselves. The stock barrier waits, deaf to signals, even for a host that failed."""
