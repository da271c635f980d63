"""Tells the watchdog that modules keep running, as in an evaluation on one rank or in one long forward pass.

A global hook slows every module call down. So it exists only after a long silence, and only until the next call.
"""

from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from phalanx.record import recorder


class ModuleProbe:
    def __init__(self) -> None:
        self._handle: RemovableHandle | None = None

    def arm(self) -> None:
        """The next call of any module, on any thread, counts as progress."""
        if self._handle is None:
            self._handle = register_module_forward_pre_hook(self._on_call)

    def disarm(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.remove()

    def _on_call(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # where a side effect would break the graph
            recorder.progress()
            self.disarm()
