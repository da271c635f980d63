"""The training loop. It only yields metrics; judging, writing, showing and saving happen outside it."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from phalanx.engine import EngineInternals
from phalanx.finetune.data.batches import Batches
from phalanx.finetune.data.packing import Row
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import Prepared
from phalanx.finetune.schedule import rate_factor
from phalanx.model.results import EvalResult, StepResult

Metrics = dict[str, Any]


def take_steps(
    run: Prepared, history: History, batches: Batches, team: JobGroup, should_stop: Callable[[], object]
) -> Iterator[Metrics]:
    """Goes on from `history`, which is ready to be saved at every yield."""
    job, engine = run.job, run.engine
    if history.unvalidated:
        yield _validated(run, history, history.unvalidated, should_stop)
    while history.step < run.steps:
        started, scale, step = time.perf_counter(), engine.loss_scale, history.step + 1
        run.optimizer.param_groups[0]["lr"] = job.optimizer.lr * rate_factor(job.schedule, run.steps, history.updates)
        is_left_out = history.guard.leaves_out(step)
        result, tokens = _leave_out(run) if is_left_out else _train(run, *batches.of(step))
        history.step, history.updates = step, history.updates + (not result.skipped)
        shares = team.exchange([tokens, _peak_memory(engine.device)], "a step's metrics")
        metrics = _metrics(run, step, result, scale, shares, time.perf_counter() - started)
        metrics |= {"left_out": True} if is_left_out else {}
        is_due = step % (job.eval.every or run.steps_per_epoch) == 0 or step == run.steps
        history.unvalidated = metrics if run.validation and is_due else None
        yield _validated(run, history, metrics, should_stop) if history.unvalidated else metrics


def _train(run: Prepared, inputs: Any, target: Any) -> tuple[StepResult, int]:
    """With this rank's part of the step's tokens."""
    engine = run.engine
    leads = engine.rank == engine.data_rank * run.job.engine.tensor.size  # other ranks see the same rows
    return engine.train_step(inputs, target), int(target["lengths"].sum()) if leads else 0


def _leave_out(run: Prepared) -> tuple[StepResult, int]:
    EngineInternals(run.engine).skip_step()
    lr = run.optimizer.param_groups[0]["lr"]
    return StepResult(loss=math.nan, count=0, grad_norm=math.nan, lr=lr, skipped=True, metrics={}), 0


def _validated(run: Prepared, history: History, metrics: Metrics, should_stop: Callable[[], object]) -> Metrics:
    """A stop does not wait for the end of a validation, which the next run does again.

    It uses no `engine.loader`, whose position a checkpoint would keep.
    """
    size, results = run.job.batch_size, []
    for start in range(0, len(run.validation), size):
        if should_stop():
            return metrics
        results.append(_evaluate(run, run.validation[start : start + size]))
    loss = sum(result.loss * result.count for result in results) / sum(result.count for result in results)
    history.unvalidated = None
    return {**metrics, "validation_loss": loss if math.isfinite(loss) else None}


def _evaluate(run: Prepared, rows: list[Row]) -> EvalResult:
    engine = run.engine
    return engine.eval_step(*run.collate(rows[engine.data_rank :: engine.data_size]))


def _metrics(
    run: Prepared, step: int, result: StepResult, scale: float, shares: list[list[int]], seconds: float
) -> Metrics:
    tokens = sum(tokens for tokens, _ in shares)
    body, head = run.operations
    return {
        "step": step,
        "epoch": math.ceil(step / run.steps_per_epoch),
        "loss": result.loss if math.isfinite(result.loss) else None,
        "grad_norm": result.grad_norm if math.isfinite(result.grad_norm) else None,
        "lr": result.lr,
        "skipped": result.skipped,
        **({"loss_scale": scale} if run.engine.precision == "fp16" else {}),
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
