"""`deepspeed.runtime.lr_schedules`."""

from phalanx.compat.deepspeed.optimizers import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
