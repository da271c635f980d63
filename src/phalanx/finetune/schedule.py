"""How many steps a job takes, and the learning rate of each. By default no step has a rate of zero."""

import math

from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig, ScheduleConfig
from phalanx.finetune.data.examples import counted


def count_steps(job: JobConfig, rows: int) -> tuple[int, int]:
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
    warmup, kind = warmup_steps(schedule, steps), schedule.warmup_type
    position = done
    if kind.startswith("deepspeed"):  # it counts from -1, though not in a cosine's fall
        if done == 0 and schedule.name == "cosine":
            return 0.0
        warmup, position = max(warmup, 2), max(done - 1, 0)
    if position < warmup:
        share = math.log(position + 1, warmup) if kind == "deepspeed_log" else (position + (kind == "linear")) / warmup
        return schedule.start_factor + (1 - schedule.start_factor) * share
    fallen = (done if schedule.name == "cosine" else position) - warmup
    span = (schedule.total_steps or steps) - warmup
    progress = min(fallen / span, 1) if span > 0 else 1
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule.name]
    return schedule.end_factor + (1 - schedule.end_factor) * share


def idle_keys(schedule: ScheduleConfig) -> list[str]:
    """Those that shape a fall, if there is none. Defaults do not count, since `resolved.yaml` spells them out."""
    keys = ("end_factor", "total_steps") if schedule.name == "constant" else ()
    return [f"schedule.{key}" for key in keys if getattr(schedule, key) != ScheduleConfig.model_fields[key].default]
