"""Lets the watchdog time the script's own collectives on a default process group that Phalanx has started.

Gloo's timer would end a barrier while rank 0 is still evaluating. It stays as a later limit, for the waits that no
stack shows, such as that for an asynchronous operation.
"""

import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from phalanx.distributed import shutdown

_LONGER = 10  # times the group's own timeout


class UserCollectives:
    def __init__(self) -> None:
        self._backend: Any = None
        if shutdown.has_started_default_group() and dist.get_world_size() > 1:
            self._backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
            self._usual: timedelta = self._backend.options._timeout
            self._backend._set_default_timeout(self._usual * _LONGER)

    def close(self) -> None:
        if self._is_lengthened():
            self._backend._set_default_timeout(self._usual)
        self._backend = None

    def limit(self) -> float | None:
        """Returns the seconds that the main thread's collective may wait without progress, or None if it is in none."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None or frame.f_globals is not vars(dist.distributed_c10d) or not self._is_lengthened():
            return None
        arguments = frame.f_locals
        is_default = "group" in arguments and arguments["group"] in (None, dist.group.WORLD)
        return self._usual.total_seconds() if is_default and arguments.get("timeout") is None else None

    def _is_lengthened(self) -> bool:
        """The script may have set a timeout of its own since."""
        return self._backend is not None and self._backend.options._timeout == self._usual * _LONGER
