"""How many steps a job takes, and the learning rate of each. By default no step has a learning rate of zero."""

import math

from phalanx.errors import ConfigError, counted
from phalanx.finetune.config import JobConfig, ScheduleConfig
from phalanx.optim.lr_schedules import cosine_decay, deepspeed_warmup, deepspeed_warmup_steps, interpolate


def count_steps(job: JobConfig, sequences: int) -> tuple[int, int]:
    """Returns the steps of an epoch and of the job."""
    per_epoch = sequences // job.batch_size if job.data.drop_last else math.ceil(sequences / job.batch_size)
    if per_epoch == 0:
        made = counted(sequences, "sequence")
        raise ConfigError(f"data.drop_last leaves no step: the data makes {made} and batch_size is {job.batch_size}")
    if job.epochs is None:
        return per_epoch, job.max_steps or per_epoch
    return per_epoch, min(job.epochs * per_epoch, job.max_steps or job.epochs * per_epoch)


def warmup_steps(schedule: ScheduleConfig, steps: int) -> int:
    return math.ceil(3 * steps / 100) if schedule.warmup_steps == "auto" else schedule.warmup_steps


def lr_factor(schedule: ScheduleConfig, steps: int, done: int) -> float:
    """Returns the fraction of the peak learning rate for the step that follows `done` updates."""
    warmup, kind, iteration = warmup_steps(schedule, steps), schedule.warmup_type, done
    if kind.startswith("deepspeed"):
        warmup, iteration = deepspeed_warmup_steps(warmup), done - 1
        if iteration < 0 and schedule.name == "cosine":
            return 0.0
    if iteration < warmup:
        return interpolate(schedule.start_factor, 1, _warmup_fraction(kind, iteration, warmup))
    since_warmup = (done if schedule.name == "cosine" else iteration) - warmup  # DeepSpeed's cosine is a step ahead
    decay_steps = (schedule.total_steps or steps) - warmup
    progress = min(since_warmup / decay_steps, 1) if decay_steps > 0 else 1
    fraction = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine_decay(progress)}[schedule.name]
    return interpolate(schedule.end_factor, 1, fraction)


def _warmup_fraction(kind: str, iteration: int, warmup: int) -> float:
    if kind == "linear":
        return (iteration + 1) / warmup
    if kind == "from_zero":
        return iteration / warmup
    return deepspeed_warmup(iteration, warmup, logarithmic=kind == "deepspeed_log")


def ignored_keys(schedule: ScheduleConfig) -> list[str]:
    """Returns the decay's keys that a constant schedule sets. Defaults do not count: `resolved.yaml` lists them."""
    keys = ("end_factor", "total_steps") if schedule.name == "constant" else ()
    return [f"schedule.{key}" for key in keys if getattr(schedule, key) != ScheduleConfig.model_fields[key].default]
