"""One rank of `phalanx train`. However many ranks there are, a refusal is one message, from rank 0."""

import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from phalanx.cli.jobs import open_job
from phalanx.cli.launch.launcher import REFUSED
from phalanx.cli.library_logs import silence_libraries
from phalanx.cli.streams import expendable_streams
from phalanx.config import Config
from phalanx.errors import Error, escaped_lines
from phalanx.record import recorder
from phalanx.runtime.job_signals import UNFINISHED, RankSignals


def run_job(path: str, overrides: Sequence[str], *, check: bool = False) -> int:
    """Runs the job as this rank, and returns the exit code."""
    with closing(RankSignals()) as interrupts, expendable_streams():
        silence_libraries()

        from phalanx.finetune.check import check_job
        from phalanx.finetune.guard.recovery import Diverged
        from phalanx.finetune.job_group import JobGroup
        from phalanx.finetune.planner.auto_layout import fit_job
        from phalanx.finetune.training import train

        with closing(JobGroup(_timeout_of(path, overrides))) as group:
            try:
                opened = group.run_on_all("reading the job", partial(open_job, path, overrides, group.size))
                for remark in opened.remarks:
                    group.log(remark)
                fit = partial(
                    fit_job,
                    group=group,
                    job_on=lambda ranks: open_job(path, overrides, ranks).job,
                    is_auto=opened.is_auto,
                    pinned=opened.pinned,
                    must_fit=not check,
                )
                job = fit(opened.job)
                if check:
                    check_job(job, group)
                    return 0
                replan = (lambda length: fit(opened.job.with_length(length)).engine) if opened.is_auto else None
                if train(job, group, interrupts, replan):
                    return 0
                recorder.end(stop=interrupts.first and interrupts.first.name)
                return UNFINISHED
            except Exception as error:
                details = {"kind": error.kind, "step": error.step} if isinstance(error, Diverged) else {}
                recorder.fail(error, **details)
                interrupts.defer()  # a launcher signals the other ranks when one exits
                if not (isinstance(error, Error) and group.all_failed_with(error)):
                    raise
                if group.is_main:
                    print(escaped_lines(f"phalanx: {error}"), file=sys.stderr, flush=True)
                group.exchange(None, "stopping")  # so that none exits before rank 0 has reported it
                return REFUSED


def _timeout_of(path: str, overrides: Sequence[str]) -> float:
    """Returns the job's timeout. A job that cannot be read is refused later, so that one rank reports it for all."""
    try:
        return open_job(path, overrides).job.engine.timeout
    except Error:
        return Config().timeout
