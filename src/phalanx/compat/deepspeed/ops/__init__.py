"""`deepspeed.ops`: the optimizers that DeepSpeed has kernels for."""

from phalanx.compat.deepspeed.ops import adam, lamb

__all__ = ["adam", "lamb"]
