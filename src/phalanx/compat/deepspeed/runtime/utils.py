"""`deepspeed.runtime.utils`."""

from phalanx.compat.deepspeed import comm
from phalanx.compat.deepspeed.accelerator import get_accelerator
from phalanx.compat.deepspeed.utils import logger

__all__ = ["see_memory_usage"]


def see_memory_usage(message: str, force: bool = False) -> None:
    """Logs the device's memory on rank 0, if `force` is set."""
    if force and not (comm.is_initialized() and comm.get_rank()):
        device = get_accelerator()
        used, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        logger.info("%s: %.2f GiB allocated, and at most %.2f GiB", message, used, peak)
        device.reset_peak_memory_stats()
