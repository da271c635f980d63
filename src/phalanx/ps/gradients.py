"""Pushes each gradient as backward finishes it, and later replaces it with the workers' average.

Invariant: each worker pushes each parameter's name once between two synchronizations, with a value or without. So a
parameter that only some workers used counts as zero on the others, and one that none used keeps no gradient.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.errors import UsageError
from phalanx.ps.compression import Compressor
from phalanx.ps.ops import current_session
from phalanx.ps.session import PendingResult
from phalanx.ps.values import require_dense
from phalanx.record import recorder

# Each parameter's averagers, by age. The garbage collector cannot see through a hook, so it must not hold them.
_averagers = WeakIdKeyDictionary()
_numbers = itertools.count()


class _Push(NamedTuple):
    pending: PendingResult
    context: Any  # the compressor's
    gradient: Tensor | None
    version: int
    checksum: Tensor | None  # shows a change that the version does not: through `.data`, or by a GradScaler


class GradientAverager:
    def __init__(self, compression: Compressor, passes: int, on_gradient: Callable[[], bool] = lambda: True) -> None:
        """Pushes a gradient after `passes` backward passes. `on_gradient` returns whether the current one counts."""
        if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
            raise UsageError(f"compression should be Compression.none or Compression.fp16, not {compression!r}")
        self._session, self._compression, self._on_gradient = current_session(), compression, on_gradient
        self.passes = passes
        self._serial = next(_numbers)
        number = self._session.count("wrapper")
        self._prefix = "Gradient." if number == 1 else f"Gradient {number}."
        self._names: dict[Tensor, str] = {}
        self._passes = Counter[Tensor]()
        self._pushes: dict[Tensor, _Push] = {}

    @property
    def has_local_gradients(self) -> bool:
        """Whether backward has added something that is not yet averaged."""
        return bool(self._passes)

    def track(self, named: Iterable[tuple[str, Tensor]]) -> None:
        """Hooks the parameters. Only a parameter's newest live averager is called, so an optimizer can be replaced."""
        if self._session.info.size == 1:
            return
        for name, parameter in named:
            if parameter.requires_grad and parameter not in self._names:
                self._names[parameter] = name
                if parameter not in _averagers:
                    _averagers[parameter] = WeakValueDictionary()
                    parameter.register_post_accumulate_grad_hook(_notify_averager)
                _averagers[parameter][self._serial] = self

    def synchronize(self) -> None:
        if self._session.info.size == 1:
            return
        try:
            self._require_untouched()
            for parameter in reversed(self._names):
                if parameter not in self._pushes:
                    self._push(parameter)
            for parameter, push in self._pushes.items():
                if (average := push.pending.result()) is not None:
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter)
                    parameter.grad.data.copy_(self._compression.decompress(average, push.context))
        finally:
            self._passes.clear()
            self._pushes.clear()
        recorder.end_step(self._session.count("step"), 0)

    def _count(self, parameter: Tensor) -> None:
        if not self._on_gradient():
            return
        if parameter in self._pushes:
            raise UsageError(
                f"{self._names[parameter]} got more than {self.passes} gradients between two steps; to accumulate "
                "them, raise backward_passes_per_step, or use no_sync() of DistributedDataParallel"
            )
        self._passes[parameter] += 1
        if self._passes[parameter] >= self.passes and self._session.is_open:
            self._push(parameter)

    def _push(self, parameter: Tensor) -> None:
        """Starts one average. All have one priority, so that workers send the same parts whatever their pace."""
        name, gradient = self._prefix + self._names[parameter], parameter.grad
        values = (parameter if gradient is None else gradient).detach()
        require_dense(values, name)
        compressed, context = self._compression.compress(values)
        pending = self._session.submit(compressed, name, "average", is_absent=gradient is None)
        checksum = None if gradient is None else values.sum()
        self._pushes[parameter] = _Push(pending, context, gradient, values._version, checksum)

    def _require_untouched(self) -> None:
        untouched = {parameter: _is_untouched(parameter.grad, push) for parameter, push in self._pushes.items()}
        devices = {flag.device for flag in untouched.values()}
        by_device = ([flag for flag in untouched.values() if flag.device == device] for device in devices)
        if not all(torch.stack(flags).all() for flags in by_device):  # one wait for the GPU, not one a parameter
            changed = next(parameter for parameter, flag in untouched.items() if not flag)
            raise UsageError(
                f"the gradient of {self._names[changed]} was changed while it was being averaged; call "
                "optimizer.synchronize() before clipping, unscaling or zeroing it, and step in skip_synchronize()"
            )


def _notify_averager(parameter: Tensor) -> None:
    if living := dict(_averagers[parameter].items()):
        living[max(living)]._count(parameter)


def _is_untouched(gradient: Tensor | None, push: _Push) -> Tensor:
    """Returns whether the gradient is as it was pushed, as a scalar that stays on its device."""
    assert push.checksum is not None
    if gradient is None or gradient is not push.gradient or gradient._version != push.version:
        return torch.tensor(False, device="cpu")
    return torch.isclose(gradient.sum(), push.checksum, rtol=0, atol=0, equal_nan=True)
