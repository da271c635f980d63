"""`deepspeed.runtime`: the paths under which scripts import DeepSpeed's inner names."""

from phalanx.compat.deepspeed.runtime import engine, lr_schedules, utils, zero

__all__ = ["engine", "lr_schedules", "utils", "zero"]
