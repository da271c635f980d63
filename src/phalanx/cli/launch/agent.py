"""Runs one attempt of this node's ranks on torch's elastic agent.

The stock agent kills ranks 30 s after it passes on a signal, and also 30 s after the first of them exits with 75.
This one has no deadline for ranks that were asked to stop.
"""

import contextlib
import json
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

from phalanx.cli.launch.exit_reports import ExitReports, JobEnded
from phalanx.cli.launch.failure_report import FailureReporter
from phalanx.cli.launch.launcher import REFUSED
from phalanx.cli.launch.rendezvous import LaunchAttempt
from phalanx.cli.launch.roles import NodeRoles, assign_roles
from phalanx.distributed.group import cause_of
from phalanx.errors import ClusterError
from phalanx.record.folders import WORKER_ENDED
from phalanx.runtime.job_signals import SECOND_CTRL_C, UNFINISHED, print_to_stderr
from phalanx.runtime.signals import STOP_SIGNALS

_GRACE_SECONDS = 2.0  # after the first rank has failed, ranks that keep records have this long to add their own errors


@dataclass(frozen=True)
class LaunchSpec:
    work: Sequence[str] | NodeRoles  # Python's arguments, or each process's command
    max_restarts: int
    is_job: bool  # whether the ranks are those of `phalanx train`
    received: list[signal.Signals]  # whatever is added to it is passed on to the ranks


class AttemptResult(NamedTuple):
    code: int
    failed: bool = False
    will_repeat: bool = False  # whether a restart would fail in the same way


def run_attempt(spec: LaunchSpec, attempt: LaunchAttempt, reports: ExitReports) -> AttemptResult:
    """Starts this node's ranks, and returns when none of them is left."""
    logging.disable(logging.ERROR)  # the agent logs each signal that it sends
    node = spec.work if isinstance(spec.work, NodeRoles) else assign_roles(spec.work, attempt.counts, attempt.node_rank)
    with contextlib.closing(FailureReporter(attempt.name, node.node_rank)) as reporter:
        agent = _Agent(spec, attempt, node, reports=reports, reporter=reporter)
        try:
            agent.run()
        except SignalException as stop:
            print_to_stderr(f"stopped by {stop.sigval.name}")
            return AttemptResult(128 + stop.sigval)
        except DistError as error:
            raise ClusterError(f"a node went away before its ranks had started: {cause_of(error)}") from error
        finally:
            agent.kill_all()
    return agent.result


def _worker_spec(attempt: LaunchAttempt, node: NodeRoles, max_restarts: int) -> WorkerSpec:
    script = str(Path(__file__).with_name("exec_rank.py"))
    roles = json.dumps([(role.variables, role.command) for role in node.roles])
    arguments = ("-I", "-S", script, str(os.getpid()), roles, *node.command)
    handler = StaticTCPRendezvous(
        attempt.address, attempt.port, attempt.node_rank, len(attempt.hostnames), run_id=attempt.name, timeout=600
    )
    return WorkerSpec(
        role="rank",
        local_world_size=len(node.roles),
        rdzv_handler=handler,
        entrypoint=sys.executable,
        args=tuple(argument.replace("$", "$$") for argument in arguments),  # the agent expands $
        max_restarts=max_restarts,
        monitor_interval=0.05,
    )


class _Agent(LocalElasticAgent):
    def __init__(
        self,
        spec: LaunchSpec,
        attempt: LaunchAttempt,
        node: NodeRoles,
        *,
        reports: ExitReports,
        reporter: FailureReporter,
    ) -> None:
        super().__init__(_worker_spec(attempt, node, spec.max_restarts), DefaultLogsSpecs(log_dir=os.devnull))
        self._remaining_restarts -= attempt.restarts  # from which the ranks get TORCHELASTIC_RESTART_COUNT
        self._is_job, self._received = spec.is_job, spec.received
        self._node, self._reports, self._reporter = node, reports, reporter
        self._signals_passed_on = 0
        self._codes: dict[int, int] = {}  # exit codes by rank, in the order seen
        self._failed_at: float | None = None
        self.result = AttemptResult(1)

    def kill_all(self) -> None:
        """Kills each rank's process group. The stock agent misses the children of a rank that has already ended."""
        for worker in self.get_worker_group().workers:
            if worker.id:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.id, signal.SIGKILL)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        # The ranks inherit the mask, so a signal stays pending until they have installed their handlers.
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if self._is_job else ())
        try:
            return super()._start_workers(worker_group)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        processes = {role.rank: context.subprocess_handlers[local].proc for local, role in enumerate(self._node.roles)}
        for number in self._received[self._signals_passed_on :]:
            self._signals_passed_on += 1
            for process in processes.values():
                process.send_signal(number)  # not to its group: a loader's workers must outlive the save
        had_exits = bool(self._codes)
        self._codes |= {rank: code for rank, process in processes.items() if (code := process.poll()) is not None}
        if self._node.has_own_servers and self._codes and not had_exits:
            with contextlib.suppress(RuntimeError):  # servers wait for a script that may never have joined them
                worker_group.store.underlying_store.set(WORKER_ENDED, "")  # type: ignore[attr-defined]

        failures = {rank: code for rank, code in self._codes.items() if not self._is_orderly(code)}
        is_running = len(self._codes) < len(processes)
        elsewhere = self._reports.failure_elsewhere() if is_running else None
        if is_running and not (self._has_stopped or elsewhere or (failures and self._is_grace_over())):
            return RunResult(WorkerState.HEALTHY)

        exits = {rank: code for rank, code in self._codes.items() if rank in failures or code in (0, UNFINISHED)}
        ended = sorted(processes.keys() - exits.keys())
        self._reporter.record_exits(self._node.world_size, exits, ended, next(iter(self._received), None))
        self.result = self._conclude(failures, elsewhere)
        if self.result.failed:
            self._reporter.silence_ranks()
        if self._reporter.is_alarmed:  # the remaining ranks hang, and would not react to SIGTERM
            self.kill_all()
        self._remaining_restarts = 0  # the launcher restarts the ranks, after a new rendezvous
        return RunResult(WorkerState.FAILED if self.result.code else WorkerState.SUCCEEDED)

    @property
    def _has_stopped(self) -> bool:
        """Whether `phalanx train` has stopped cleanly. A rank exits with 75 only if no rank has anything to save."""
        codes = list(self._codes.values())
        if not (self._is_job and UNFINISHED in codes):
            return False
        earlier = codes[: codes.index(UNFINISHED)]
        # A backend may abort a rank that loses a peer which has stopped.
        return not any(code < 0 and code != -signal.SIGABRT and not self._is_orderly(code) for code in earlier)

    def _is_orderly(self, code: int) -> bool:
        """Returns whether a rank has finished, or has stopped as it was asked to."""
        return code in (0, UNFINISHED) or any(code in (-number, 128 + number) for number in self._received)

    def _is_grace_over(self) -> bool:
        """Returns whether the other ranks have had their time to fail too. The first call starts the clock."""
        self._failed_at = self._failed_at or time.monotonic()
        return not self._reporter.records or time.monotonic() - self._failed_at > _GRACE_SECONDS

    def _conclude(self, failures: dict[int, int], elsewhere: JobEnded | None) -> AttemptResult:
        if self._has_stopped:
            return AttemptResult(UNFINISHED)
        if self._is_job and next(iter(failures.values()), None) == REFUSED:
            return AttemptResult(REFUSED, failed=True, will_repeat=True)
        if failures:
            return AttemptResult(self._reporter.report(failures), failed=True, will_repeat=self._reporter.will_repeat)
        if elsewhere:
            print_to_stderr(str(elsewhere))
            return AttemptResult(elsewhere.code, failed=True)
        if set(self._codes.values()) <= {0, UNFINISHED}:
            return AttemptResult(max(self._codes.values()))
        if signal.SIGKILL in self._received:  # which stands for a second Ctrl-C
            print_to_stderr(SECOND_CTRL_C)
            return AttemptResult(128 + signal.SIGINT)
        print_to_stderr(f"stopped by {self._received[0].name}")
        return AttemptResult(128 + self._received[0])

    def _record_worker_events(self, result: RunResult) -> None:
        """Does nothing. Torch's telemetry needs each rank's result, which `_monitor_workers` does not return."""

    def _exit_barrier(self) -> None:
        """Does nothing; see `ExitReports`. The stock barrier ignores signals, and waits even for a failed node."""
