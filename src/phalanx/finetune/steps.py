"""The training loop. It only yields metrics; writing, showing and saving happen outside it."""

import itertools
import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from phalanx.finetune.history import History
from phalanx.finetune.packing import collate
from phalanx.finetune.preparation import Prepared
from phalanx.finetune.schedule import rate_factor
from phalanx.finetune.team import Stopped, Team
from phalanx.results import StepResult

Metrics = dict[str, Any]


def take_steps(run: Prepared, history: History, team: Team, should_stop: Callable[[], object]) -> Iterator[Metrics]:
    """Goes on from `history`, which is ready to be saved at every yield."""
    job, engine, data = run.job, run.engine, run.job.data
    cut = partial(collate, packed=data.packed)
    loader = engine.loader(run.train, job.batch_size, data.shuffle, job.seed, collate_fn=cut, drop_last=data.drop_last)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    if history.unvalidated:
        yield _validated(run, history, history.unvalidated, should_stop)
    while history.step < run.steps:
        started, scale = time.perf_counter(), engine.loss_scale
        inputs, target = next(batches)
        run.optimizer.param_groups[0]["lr"] = job.optimizer.lr * rate_factor(job.schedule, run.steps, history.updates)
        result = engine.train_step(inputs, target)
        history.step, history.updates = history.step + 1, history.updates + (not result.skipped)
        _require_sound(run, history.step, result, scale)
        shares = team.exchange([int(target["lengths"].sum()), _peak_memory(engine.device)], "a step's metrics")
        metrics = _metrics(run, history.step, result, scale, shares, time.perf_counter() - started)
        is_due = history.step % (job.eval.every or run.steps_per_epoch) == 0 or history.step == run.steps
        yield _validated(run, history, metrics, should_stop) if run.validation and is_due else metrics


def _validated(run: Prepared, history: History, metrics: Metrics, should_stop: Callable[[], object]) -> Metrics:
    """A stop does not wait for the end of a validation, which the next run does again.

    It uses no `engine.loader`, whose position a checkpoint would keep.
    """
    engine, size, results = run.engine, run.job.batch_size, []
    history.unvalidated = metrics
    for start in range(0, len(run.validation), size):
        if should_stop():
            return metrics
        rows = run.validation[start : start + size][engine.data_rank :: engine.data_size]
        results.append(engine.eval_step(*collate(rows, run.job.data.packed)))
    loss = sum(result.loss * result.count for result in results) / sum(result.count for result in results)
    _require_finite(history.step, {"validation loss": loss})
    history.unvalidated = None
    return {**metrics, "validation_loss": loss}


def _require_sound(run: Prepared, step: int, result: StepResult, scale: float) -> None:
    """In fp16 a gradient that overflows is how the loss scale finds its level, for as long as that can fall."""
    settings = run.job.engine
    if settings.precision != "fp16":
        _require_finite(step, {"loss": result.loss, "gradient norm": result.grad_norm})
    elif not math.isfinite(result.loss) or (result.skipped and scale <= settings.loss_scale.minimum):
        figures = {"loss": result.loss, "gradient norm": result.grad_norm}
        _require_finite(step, figures, "engine.precision=bf16, or a lower optimizer.lr")


def _require_finite(step: int, figures: dict[str, float], remedy: str = "a lower optimizer.lr") -> None:
    if not all(map(math.isfinite, figures.values())):
        found = " and ".join(f"a {name} of {value:.4g}" for name, value in figures.items())
        raise Stopped(f"step {step} has {found}, so no model is saved; try {remedy}")


def _metrics(
    run: Prepared, step: int, result: StepResult, scale: float, shares: list[list[int]], seconds: float
) -> Metrics:
    tokens = sum(tokens for tokens, _ in shares)
    body, head = run.operations
    return {
        "step": step,
        "epoch": math.ceil(step / run.steps_per_epoch),
        "loss": result.loss,
        "grad_norm": result.grad_norm if math.isfinite(result.grad_norm) else None,
        "lr": result.lr,
        **({"loss_scale": scale, "skipped": result.skipped} if run.engine.precision == "fp16" else {}),
        "tokens": tokens,
        "trained_tokens": round(result.count),
        "seconds": seconds,
        "tflops": (body * tokens + head * result.count) / seconds / 1e12,
        "peak_memory_bytes": max(memory for _, memory in shares),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
