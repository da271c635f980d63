"""How many steps a job takes, and the learning rate of each. No step has a rate of zero."""

import math

from phalanx.errors import ConfigError
from phalanx.finetune.corpus import counted
from phalanx.finetune.job import Job, ScheduleConfig


def count_steps(job: Job, rows: int) -> tuple[int, int]:
    """The steps of an epoch and of the job."""
    per_epoch = rows // job.batch_size if job.data.drop_last else math.ceil(rows / job.batch_size)
    if per_epoch == 0:
        raise ConfigError(
            f"data.drop_last leaves no step: the data makes {counted(rows, 'row')} and batch_size is {job.batch_size}"
        )
    if job.epochs is None:
        return per_epoch, job.max_steps or per_epoch
    return per_epoch, min(job.epochs * per_epoch, job.max_steps or job.epochs * per_epoch)


def warmup_steps(schedule: ScheduleConfig, steps: int) -> int:
    return math.ceil(3 * steps / 100) if schedule.warmup_steps == "auto" else schedule.warmup_steps


def rate_factor(schedule: ScheduleConfig, steps: int, done: int) -> float:
    """The share of the peak rate for the step that follows `done` updates."""
    warmup = warmup_steps(schedule, steps)
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(steps - warmup, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule.name]
