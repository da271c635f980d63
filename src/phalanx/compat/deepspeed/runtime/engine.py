"""`deepspeed.runtime.engine`."""

from phalanx.compat.deepspeed.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
