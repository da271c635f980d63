"""The training loop. It only yields metrics; the guard, logging and checkpointing run outside it."""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch

from phalanx.engine import EngineInternals
from phalanx.finetune.data.batches import Batches
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.logs.expert_load import ExpertLoad
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.samples import Sampler
from phalanx.finetune.schedule import lr_factor
from phalanx.model.results import StepResult

Metrics = dict[str, Any]
_TokenCounts = tuple[int, int]  # all tokens, and the trained ones


def take_steps(
    run: PreparedJob,
    history: History,
    batches: Batches,
    group: JobGroup,
    should_stop: Callable[[], object],
    sampler: Sampler | None = None,
) -> Iterator[Metrics]:
    """Trains from where `history` stands, and keeps it ready to be saved at every yield."""
    job, peaks = run.job, [param_group["lr"] for param_group in run.optimizer.param_groups]
    if history.unvalidated:
        yield _validate(run, history, history.unvalidated, should_stop, sampler)
    with closing(ExpertLoad(run.engine.model, run.engine.device)) as load:
        while history.step < run.steps:
            started, loss_scale, step = time.perf_counter(), run.engine.loss_scale, history.step + 1
            for param_group, peak in zip(run.optimizer.param_groups, peaks, strict=True):
                param_group["lr"] = peak * lr_factor(job.schedule, run.steps, history.updates)
            is_left_out = history.guard.leaves_out(step)
            load.clear()
            result, tokens = _leave_out(run) if is_left_out else _train(run, *batches.of(step))
            history.step = step
            if not result.skipped:
                history.updates += 1
            metrics = _step_metrics(run, step, result, loss_scale) | _throughput(run, tokens, started, group)
            metrics |= load.metrics(group.communicator)
            if is_left_out:
                metrics["left_out"] = True
            if (run.validation or sampler) and (
                step % (job.eval.every or run.steps_per_epoch) == 0 or step == run.steps
            ):
                metrics = _validate(run, history, metrics, should_stop, sampler)
            yield metrics


def _train(run: PreparedJob, inputs: Any, target: Any) -> tuple[StepResult, _TokenCounts]:
    """Takes a step, and counts the batch's tokens on one of the ranks that see it."""
    engine = run.engine
    is_first = engine.rank == engine.data_rank * run.job.engine.context.size * run.job.engine.tensor.size
    return engine.train_step(inputs, target), run.task.count_tokens(target) if is_first else (0, 0)


def _leave_out(run: PreparedJob) -> tuple[StepResult, _TokenCounts]:
    EngineInternals(run.engine).skip_step()
    lr = run.optimizer.param_groups[0]["lr"]
    return StepResult(loss=math.nan, count=0, grad_norm=math.nan, lr=lr, skipped=True, metrics={}), (0, 0)


def _validate(
    run: PreparedJob, history: History, metrics: Metrics, should_stop: Callable[[], object], sampler: Sampler | None
) -> Metrics:
    """Adds the validation's results to a step's metrics. After a stop those stay in `history`, for the next run."""
    metrics = history.unvalidated = {key: value for key, value in metrics.items() if key != "samples"}
    if (evaluated := _evaluate(run, should_stop)) is None:
        return metrics
    if (samples := sampler.generate(should_stop) if sampler else []) is None:
        return metrics
    history.unvalidated = None
    return metrics | evaluated | ({"samples": samples} if samples else {})


def _evaluate(run: PreparedJob, should_stop: Callable[[], object]) -> Metrics | None:
    """Returns None after a stop. It uses no `engine.loader`, whose position a checkpoint would keep."""
    engine, size, results = run.engine, run.job.batch_size, []
    for start in range(0, len(run.validation), size):
        if should_stop():
            return None
        sequences = run.validation[start : start + size]
        results.append(engine.eval_step(*run.collate(sequences[engine.data_rank :: engine.data_size])))
    sums: Counter[str] = Counter()
    for result in results:
        sums.update({name: mean * result.count for name, mean in {"loss": result.loss, **result.metrics}.items()})
    count = sum(result.count for result in results)
    return {f"validation_{name}": _finite_or_none(total / count) for name, total in sums.items()}


def _step_metrics(run: PreparedJob, step: int, result: StepResult, loss_scale: float) -> Metrics:
    return {
        "step": step,
        "epoch": math.ceil(step / run.steps_per_epoch),
        "loss": _finite_or_none(result.loss),
        "grad_norm": _finite_or_none(result.grad_norm),
        "lr": result.lr,
        "skipped": result.skipped,
        **({"loss_scale": loss_scale} if run.engine.precision == "fp16" else {}),
        **{name: _finite_or_none(value) for name, value in result.metrics.items()},
    }


def _throughput(run: PreparedJob, own_tokens: _TokenCounts, started: float, group: JobGroup) -> Metrics:
    """Sums a step's tokens over the ranks, and times it. Collective."""
    by_rank = group.exchange([*own_tokens, _peak_memory(run.engine.device)], "a step's metrics")
    tokens, trained_tokens, memory = zip(*by_rank, strict=True)
    seconds = time.perf_counter() - started
    body_flops, head_flops = run.flops_per_token
    return {
        "tokens": sum(tokens),
        "trained_tokens": sum(trained_tokens),
        "seconds": seconds,
        "tflops": (body_flops * sum(tokens) + head_flops * sum(trained_tokens)) / seconds / 1e12,
        "peak_memory_bytes": max(memory),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN
