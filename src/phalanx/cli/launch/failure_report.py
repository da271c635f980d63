"""Adds the launcher's view to its ranks' records, and prints the diagnosis when they fail."""

import json
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from phalanx.errors import ConfigError, DataError
from phalanx.record import folders
from phalanx.record.ring import FORMAT
from phalanx.runtime.job_signals import FIRST_REPORTER, print_to_stderr


def use_run_dir(run_dir: str | None) -> None:
    if run_dir is not None:
        try:
            (path := Path(run_dir).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--run-dir {run_dir}: {error.strerror or error}") from None
        os.environ[folders.RUN_DIR] = str(path)


class FailureReporter:
    """Reports on one attempt on one node. The ranks find its scratch folder through the environment."""

    def __init__(self, attempt: str, node_rank: int) -> None:
        self._attempt, self._node_rank = attempt, node_rank
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        with suppress(OSError):  # on a full disk the ranks print their own diagnosis
            self._scratch = tempfile.TemporaryDirectory(prefix="phalanx-launcher-", ignore_cleanup_errors=True)
            os.environ[folders.LAUNCHER] = self._scratch.name
        self._folder = Path(self._scratch.name if self._scratch else os.devnull)
        os.environ |= {folders.ATTEMPT: attempt, FIRST_REPORTER: str(self._folder / "first word")}

    @property
    def records(self) -> Path | None:
        """The folder of the ranks' records, once a rank has made one."""
        link = self._folder / folders.LINK
        return link.resolve() if link.exists() else None

    @property
    def will_repeat(self) -> bool:
        return (self._folder / folders.REPEATS).exists()

    @property
    def is_alarmed(self) -> bool:
        """Whether a rank's watchdog has found a hang."""
        return bool(self.records and (self.records / folders.ALARM).exists())

    def silence_ranks(self) -> None:
        """Keeps ranks that are ended because of a failure from saying that the job was merely stopped."""
        with suppress(OSError):
            Path(os.environ[FIRST_REPORTER]).touch()

    def record_exits(
        self, size: int, exits: Mapping[int, int], ended: Sequence[int], received: signal.Signals | None
    ) -> None:
        """Saves the exit codes of the ranks that ended by themselves, and the ranks that were `ended` by a signal."""
        note = {"format": FORMAT, "size": size, "exits": exits, "ended": ended, "signal": received and received.name}
        with suppress(OSError):
            run_dir = os.environ.get(folders.RUN_DIR)
            if folder := self.records or (run_dir and folders.attempt_folder(Path(run_dir), self._attempt)):
                (folder / f"launcher-{self._node_rank}.json").write_text(json.dumps(note))

    def report(self, failures: Mapping[int, int]) -> int:
        """Says why the job failed, and returns the exit code of the rank at fault."""
        from phalanx.diagnose.doctor.formatting import render
        from phalanx.diagnose.doctor.records import explain_records

        culprits: Sequence[int] = ()
        text = "; ".join(f"rank {rank} {_describe_exit(code)}" for rank, code in failures.items())
        with suppress(DataError, OSError):
            if (folder := self.records) and (verdict := explain_records(folder)).findings:
                culprits, text = verdict.findings[0].ranks, f"the job failed\n{render(verdict)}"
                (folder / folders.DIAGNOSIS).write_text(f"{text}\n")
        print_to_stderr(text)
        code = next((failures[rank] for rank in culprits if rank in failures), next(iter(failures.values())))
        return code if code > 0 else 128 - code

    def close(self) -> None:
        os.environ.pop(folders.LAUNCHER, None)
        if self._scratch:
            self._scratch.cleanup()


def _describe_exit(code: int) -> str:
    from phalanx.diagnose.doctor.formatting import name_signal

    if code > 0:
        return f"failed with exit code {code}"
    hint = " (often for lack of memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {name_signal(-code)}{hint}"
