"""Makes any optimizer step on the workers' average gradient."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from phalanx.errors import UsageError
from phalanx.ps.compression import Compression, Compressor
from phalanx.ps.gradients import GradientAverager
from phalanx.ps.ops import push_pull_inplace
from phalanx.runtime.attributes import overriding


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
) -> Any:
    """Returns the same object with three more methods, so that it keeps its state and its schedulers."""
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, _Distributed):
        raise UsageError(f"DistributedOptimizer needs a torch optimizer that it has not wrapped yet, not {optimizer!r}")
    names = _names(named_parameters or ())
    averager = GradientAverager(compression, _passes(backward_passes_per_step))
    optimizer.__class__ = type(type(optimizer).__name__, (_Distributed, type(optimizer)), {})
    assert isinstance(optimizer, _Distributed)
    optimizer._distribute(names, averager)
    return optimizer


class _Distributed(Optimizer):
    def _distribute(self, names: dict[Tensor, str], averager: GradientAverager) -> None:
        self._ps_names, self._ps_averager, self._ps_is_skipping = names, averager, False
        self._track_groups()
        self.register_step_pre_hook(_Distributed._before_step)

    @property
    def backward_passes_per_step(self) -> int:
        return self._ps_averager.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._ps_averager.passes = _passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Returns when each gradient is the workers' average."""
        self._track_groups()
        self._ps_averager.synchronize()

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Keeps a step that follows `synchronize` from averaging again."""
        return overriding(self, "_ps_is_skipping", True)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError("a copy of a DistributedOptimizer would train alone; save or copy its state_dict()")

    def _track_groups(self) -> None:
        """Hooks new parameters. Groups may be added, and parameters unfrozen, at any time."""
        self._ps_averager.track(
            (self._ps_names.get(parameter, f"parameter {index} of group {number}"), parameter)
            for number, group in enumerate(self.param_groups)
            for index, parameter in enumerate(group["params"])
        )

    def _before_step(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if arguments[1:] and callable(arguments[1]):
            return (self, self._averaged(arguments[1]), *arguments[2:]), options
        if options.get("closure"):
            return arguments, options | {"closure": self._averaged(options["closure"])}
        self._average()
        return None

    def _average(self) -> None:
        is_scaled = hasattr(self, "found_inf")  # a GradScaler has looked for overflow in this worker's gradients alone
        if self._ps_averager.has_local_gradients and (self._ps_is_skipping or is_scaled):
            raise UsageError("this step would use one worker's gradients; call optimizer.synchronize() before it")
        if not self._ps_is_skipping:
            self.synchronize()

    def _averaged(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self._average()
            if isinstance(self, LBFGS):  # whose line search reads the loss too
                return push_pull_inplace(torch.as_tensor(loss).detach().clone(), name="LBFGS.loss")
            return loss

        return run


def _names(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    named = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Tensor) for pair in named):
        raise UsageError("named_parameters should hold (name, parameter) pairs, as model.named_parameters() does")
    if repeated := [str(name) for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise UsageError(f"the names in named_parameters must differ, and these repeat: {', '.join(repeated)}")
    return {parameter: str(name) for name, parameter in named}


def _passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step should be a number from 1, not {passes!r}")
    return passes
