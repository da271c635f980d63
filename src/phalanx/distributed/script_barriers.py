"""Lets a rank serve the engine while the script makes it wait in `torch.distributed`'s own barrier or shutdown."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch.distributed as dist


def precede_script_barriers(barrier: Callable[[], None], shutdown: Callable[[], None], undo: ExitStack) -> None:
    """Runs these before `dist.barrier` and `dist.destroy_process_group` of the default group, until `undo` closes."""
    for name, first in (("barrier", barrier), ("destroy_process_group", shutdown)):
        undo.callback(setattr, dist, name, usual := getattr(dist, name))
        setattr(dist, name, _preceded(usual, first))


def _preceded(usual: Callable[..., Any], first: Callable[[], None]) -> Callable[..., Any]:
    @wraps(usual)
    def call(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group in (None, dist.group.WORLD):
            first()
        return usual(group, *args, **kwargs)

    return call
