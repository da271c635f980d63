"""The curves that a job's learning rate schedule and DeepSpeed's schedulers have in common."""

import math


def deepspeed_warmup_steps(steps: int) -> int:
    """Returns the length of DeepSpeed's warm-up, which is never under two steps."""
    return max(steps, 2)


def deepspeed_warmup(iteration: int, steps: int, *, logarithmic: bool) -> float:
    """Returns how far a warm-up of `steps` has come, from 0 to 1.

    DeepSpeed counts its iterations from -1, so the first two updates are both at the start.
    """
    iteration = max(iteration, 0)
    return math.log(iteration + 1, steps) if logarithmic else iteration / steps


def cosine_decay(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1, and stays there."""
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def interpolate(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction
