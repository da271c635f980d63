"""`deepspeed.runtime.zero.partition_parameters`."""

from phalanx.compat.deepspeed.zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus"]
