"""Runs a job: prepare, loop, export. The loop only yields metrics; writing and showing them happen outside it."""

import itertools
import math
import resource
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from rich.console import Console

from phalanx import native
from phalanx.engine import Engine
from phalanx.finetune.corpus import counted
from phalanx.finetune.job import Job
from phalanx.finetune.output import Output
from phalanx.finetune.packing import Row, collate
from phalanx.finetune.preparation import Prepared, prepare
from phalanx.finetune.progress import progress
from phalanx.finetune.schedule import rate_factor
from phalanx.finetune.team import Stopped, Team
from phalanx.results import StepResult

_OPTIMIZERS: dict[str, Any] = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def train(job: Job, team: Team) -> None:
    output = Output(job.output_dir)
    team.on_main("checking output_dir", output.refuse_finished)
    run = prepare(job, team)
    for remark in run.remarks:
        team.say(remark)
    engine = team.together("starting the engine", partial(_start_engine, run))
    settled = run.job.engine.model_copy(update={"precision": engine.precision})
    team.on_main("opening output_dir", partial(output.begin, run.job.model_copy(update={"engine": settled})))
    team.say(_headline(run, engine, team))
    if job.batch_size < engine.data_size:
        team.say(f"warning: batch_size {job.batch_size} gives rows to only that many of the {engine.data_size} ranks")
    with run.objective.installed(), progress(run.steps, Console(quiet=not team.is_main)) as show:
        for metrics in _steps(run, engine, team):
            team.on_main("recording a step", partial(output.record, metrics))
            show(metrics)
    team.together("exporting", partial(output.export, engine))
    team.on_main("saving the model", partial(output.publish, run.tokenizer))
    team.say(f"saved {output.model}")


def _steps(run: Prepared, engine: Engine, team: Team) -> Iterator[dict[str, Any]]:
    job = run.job
    loader = _loader(engine, job, run.train, shuffle=job.data.shuffle, seed=job.seed, drop_last=job.data.drop_last)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    started = time.perf_counter()
    for step, (inputs, target) in zip(range(1, run.steps + 1), batches, strict=False):
        result = engine.train_step(inputs, target)
        _require_finite(step, {"loss": result.loss, "gradient norm": result.grad_norm})
        shares = team.exchange([int(target["lengths"].sum()), _peak_memory(engine.device)], "a step's metrics")
        metrics = _metrics(run, step, result, shares, time.perf_counter() - started)
        if run.validation and (step % (job.eval.every or run.steps_per_epoch) == 0 or step == run.steps):
            results = [engine.eval_step(*batch) for batch in _loader(engine, job, run.validation)]
            metrics["validation_loss"] = sum(r.loss * r.count for r in results) / sum(r.count for r in results)
            _require_finite(step, {"validation loss": metrics["validation_loss"]})
        yield metrics
        started = time.perf_counter()


def _require_finite(step: int, figures: dict[str, float]) -> None:
    if not all(map(math.isfinite, figures.values())):
        found = " and ".join(f"a {name} of {value:.4g}" for name, value in figures.items())
        raise Stopped(f"step {step} has {found}, so no model is saved; try a lower optimizer.lr")


def _start_engine(run: Prepared) -> Engine:
    job = run.job
    options = job.optimizer.model_dump(exclude={"name"}, exclude_none=True)
    optimizer = _OPTIMIZERS[job.optimizer.name](run.model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, job.schedule, run.steps))
    return Engine(run.model, optimizer, job.engine, loss_fn=run.objective, scheduler=scheduler)


def _loader(engine: Engine, job: Job, rows: list[Row], **options: Any) -> Any:
    return engine.loader(rows, job.batch_size, collate_fn=partial(collate, packed=job.data.packed), **options)


def _metrics(run: Prepared, step: int, result: StepResult, shares: list[list[int]], seconds: float) -> dict[str, Any]:
    tokens = sum(tokens for tokens, _ in shares)
    body, head = run.weights_applied
    return {
        "step": step,
        "epoch": math.ceil(step / run.steps_per_epoch),
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": result.lr,
        "tokens": tokens,
        "trained_tokens": round(result.count),
        "seconds": seconds,
        "tflops": 6 * (body * tokens + head * result.count) / seconds / 1e12,
        "peak_memory_bytes": max(memory for _, memory in shares),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _headline(run: Prepared, engine: Engine, team: Team) -> str:
    job = run.job
    is_native = native.extension is not None and engine.device.type == "cpu" and job.optimizer.name != "sgd"
    return (
        f"{job.model}: {counted(run.steps, 'step')} of {job.batch_size} over "
        f"{counted(len(run.train), 'packed row' if job.data.packed else 'row')} of up to {job.data.max_length} tokens\n"
        f"{counted(team.size, 'rank')} on {engine.device.type}, ZeRO-{job.engine.zero.stage}, {engine.precision}, "
        + (f"{engine.transport} transport, " if team.size > 1 else "")
        + f"{'native' if is_native else 'torch'} {job.optimizer.name}"
    )
