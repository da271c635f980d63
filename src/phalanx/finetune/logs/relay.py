"""The process that feeds one logger. It reads calls from the job, a JSON line each, and answers only with news.

A library may prompt, print, hang or crash here, and the job loses nothing.
"""

import json
import os
import select
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from phalanx.runtime.signals import STOP_SIGNALS

Numbers = dict[str, float]


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._open, self._folder = Event, EventFileWriter, folder / "tensorboard"

    def open(self, settings: dict[str, Any], is_new: bool) -> tuple[bool, str | None]:
        """Returns whether it has seen the job before, and where to look at it."""
        is_known = any(self._folder.glob("events.out.tfevents.*"))
        self._writer = self._open(str(self._folder))
        return is_known, None

    def rewind(self, recorded: int) -> None:
        """Writes a restart event, at which TensorBoard hides the steps after `recorded`."""
        self._write(recorded + 1, session_log={"status": "START"})

    def record(self, step: int, numbers: Numbers) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in numbers.items()]})

    def close(self, has_failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class Wandb:
    """Logs to Weights & Biases. Its step counter cannot go back, so the charts use the metric `step`, which can."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._next = folder, 0

    def open(self, settings: dict[str, Any], is_new: bool) -> tuple[bool, str | None]:
        import wandb

        note = self._folder / "wandb" / "run-id"
        known = "" if is_new or not note.exists() else note.read_text().strip()
        self._run = run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or known or uuid.uuid4().hex[:12],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "phalanx"),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            dir=os.environ.get("WANDB_DIR", self._folder),
            settings=wandb.Settings(console="off"),
        )
        note.parent.mkdir(exist_ok=True)
        note.write_text(run.id)
        run.config.update(settings, allow_val_change=True)
        run.define_metric("*", step_metric="step")
        self._next = run.step
        return run.id == known, None if run.offline else run.url

    def rewind(self, recorded: int) -> None:
        """Does nothing, since a run cannot take back what it has logged."""

    def record(self, step: int, numbers: Numbers) -> None:
        self._run.log({"step": step, **numbers}, step=(counter := max(step, self._next)), commit=True)
        self._next = counter + 1

    def close(self, has_failed: bool) -> None:
        import wandb

        self._run.finish(exit_code=int(has_failed))
        wandb.teardown()


def _serve(
    name: str, folder: Path, calls: Iterator[list[Any]], tell: Callable[[str, str], None], patience: int
) -> None:
    import_module(name)  # while the job loads its model
    logger = TensorBoard(folder) if name == "tensorboard" else Wandb(folder)
    call, *arguments = next(calls)
    if call == "end":
        return
    is_known, address = logger.open(*arguments[1:])
    if address:
        tell("news", address)
    note = os.open(folder / name / "last-step", os.O_RDWR | os.O_CREAT, 0o666)
    recorded = arguments[0]
    had = min(int(os.read(note, 20) or 0), recorded) if is_known else 0
    for call, value, *_ in chain([["begin", had]], _missed(folder, had, recorded), calls):
        signal.alarm(patience)
        if call == "end":
            return logger.close(has_failed=value)
        if call == "begin":
            logger.rewind(value)
        else:
            logger.record(value["step"], _numbers(value))
        os.pwrite(note, b"%20d" % (value if call == "begin" else value["step"]), 0)


def _missed(folder: Path, had: int, recorded: int) -> list[list[Any]]:
    """Returns calls for the steps taken while the logger was off, had failed or lagged, from the rewound metrics."""
    lines = (folder / "metrics.jsonl").read_bytes().split(b"\n")[:-1][:recorded]
    return [["record", metrics] for metrics in map(json.loads, lines) if had < metrics["step"] <= recorded]


def _numbers(metrics: dict[str, Any]) -> Numbers:
    """Converts a step's metrics for a logger. A null becomes NaN, unless the step was left out."""
    absent = {} if metrics.get("left_out") else {name: float("nan") for name, value in metrics.items() if value is None}
    return absent | {
        name: +value for name, value in metrics.items() if name != "step" and isinstance(value, int | float)
    }


def main(name: str, folder: str, patience: str, grace: str) -> None:
    lines, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the job has a step or a save to go
        signal.signal(number, signal.SIG_IGN)

    def tell(kind: str, text: str) -> None:
        with suppress(OSError):  # the job has ended
            os.write(answers, f"relay {kind}: {' '.join(text.split())[:300]}\n".encode(errors="replace"))

    def leave() -> None:
        os.killpg(os.getpid(), signal.SIGKILL)  # with whatever the library has started

    def follow_the_job() -> None:
        """Ends this process soon after the job, which cannot do so if it is killed."""
        hang_up = select.poll()
        hang_up.register(lines, select.POLLHUP)
        hang_up.poll()
        time.sleep(float(grace))
        leave()

    def calls() -> Iterator[list[Any]]:
        """Yields the job's calls. SIGALRM ends the process wherever it hangs, except in the wait for the job."""
        while True:
            signal.alarm(0)
            line = lines.readline()
            signal.alarm(int(patience))
            yield json.loads(line) if line.endswith(b"\n") else ["end", True]

    threading.Thread(target=follow_the_job, daemon=True).start()
    signal.alarm(int(patience))
    try:
        _serve(name, Path(folder).absolute(), calls(), tell, int(patience))
        tell("done", "")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            tell("failure", f"it is not installed; `pip install {name}` adds it")
        else:
            tell("failure", f"{type(error).__name__}: {error}".rstrip(". "))
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
