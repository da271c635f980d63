"""Writes `metrics.jsonl` in a trainer's run folder, which `phalanx report` draws."""

import json
import math
import time
from pathlib import Path

from phalanx.errors import warn
from phalanx.finetune.logs.metrics import rewind
from phalanx.model.results import StepResult
from phalanx.record import recorder


class MetricsFile:
    """Rank 0's. It holds a line for each step, and a second one for a step that was validated."""

    def __init__(self, folder: Path, steps: int) -> None:
        """The run goes on after `steps`."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._stepped_at = folder / "metrics.jsonl", time.perf_counter()
        self._last: dict[str, float | None] = {}
        rewind(self._path, steps, warn if self._path.exists() else lambda _: None)

    def add_step(self, step: int, result: StepResult) -> None:
        now = time.perf_counter()
        host_bytes, device_bytes = recorder.memory()
        self._last = {
            "step": step,
            "loss": _finite_or_none(result.loss),
            "grad_norm": _finite_or_none(result.grad_norm),
            "lr": result.lr,
            "skipped": result.skipped,
            "seconds": now - self._stepped_at,
            "peak_memory_bytes": device_bytes or host_bytes,
        }
        self._stepped_at = now
        self._append()

    def add_validation(self, loss: float) -> None:
        if self._last:
            self._last["validation_loss"] = _finite_or_none(loss)
            self._append()
        self._stepped_at = time.perf_counter()

    def _append(self) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(self._last) + "\n")


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
