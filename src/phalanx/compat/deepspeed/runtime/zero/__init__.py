"""`deepspeed.runtime.zero`."""

from phalanx.compat.deepspeed.runtime.zero import partition_parameters
from phalanx.compat.deepspeed.zero import GatheredParameters, Init

__all__ = ["GatheredParameters", "Init", "partition_parameters"]
