"""The optimizer that Trainer steps, in the place of accelerate's."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from phalanx.errors import UsageError


class EngineOptimizer(AcceleratedOptimizer):
    """Shows the script's optimizer, and takes its steps through the engine."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._is_overflow = optimizer, False
        self.take_step: Callable[[], bool] = _refuse_step  # returns whether the step was skipped

    def step(self, closure: Any = None) -> None:
        self._is_overflow = self.take_step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        self.optimizer.zero_grad()


def _refuse_step() -> bool:
    raise UsageError("the optimizer can step only inside trainer.train()")
