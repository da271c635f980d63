"""Shows the steps: a bar on a terminal, and plain lines in a log."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from phalanx.errors import escaped

LOG_SECONDS = 10
_SHOWN = {"loss": "loss", "rewards/margins": "margin", "rewards/accuracies": "accuracy"}
_PROMPT_CHARACTERS = 200  # the end of a longer one is shown


@contextmanager
def progress(steps: int, console: Console, done: int = 0) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that takes each step's metrics."""
    columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, auto_refresh=False, disable=not console.is_interactive)
    task = bar.add_task("", total=steps, completed=done)
    recent: deque[Mapping[str, Any]] = deque(maxlen=20)
    logged = -math.inf

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal logged
        recent.append(metrics)
        step, seconds = metrics["step"], sum(each["seconds"] for each in recent)
        speed = sum(each["tokens"] for each in recent) / seconds
        left = timedelta(seconds=round((steps - step) * seconds / len(recent)))
        load = f"  busiest expert {metrics['expert_load_max']:.1f}x" if "expert_load_max" in metrics else ""
        status = f"{_scores(metrics)}{load}  {speed:,.0f} tokens/s  {left} left"
        bar.update(task, completed=step, description=status, refresh=True)
        if bar.disable and (step == steps or time.monotonic() - logged >= LOG_SECONDS):
            logged = time.monotonic()
            console.out(f"step {step}/{steps}  {status}", highlight=False)
        if "validation_loss" in metrics:
            console.out(f"step {step}/{steps}  validation {_scores(metrics, 'validation_')}", highlight=False)
        for sample in metrics.get("samples", ()):
            prompt, completion = escaped(sample["prompt"]), escaped(sample["completion"])
            prompt = prompt if len(prompt) <= _PROMPT_CHARACTERS else f"...{prompt[-_PROMPT_CHARACTERS:]}"
            console.out(f"step {step}/{steps}  prompt:     {prompt}", highlight=False)
            console.out(f"step {step}/{steps}  completion: {completion}", highlight=False)

    bar.start()
    try:
        yield show
    finally:
        if not bar.disable:
            bar.stop()


def _scores(metrics: Mapping[str, Any], prefix: str = "") -> str:
    shown = [(title, prefix + name) for name, title in _SHOWN.items()]
    return "  ".join(f"{title} {_shown(metrics[name])}" for title, name in shown if name in metrics)


def _shown(loss: float | None) -> str:
    return "none" if loss is None else f"{loss:.4f}"
