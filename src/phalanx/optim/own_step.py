"""Calls an optimizer's own `step` on tensors that stand in for its parameters, several times in one update."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from phalanx.optim.state_guard import plain_state


@dataclass
class StepTensor:
    group: int  # the number of its parameter group
    weight: Tensor  # with its `grad`
    state: dict[str, Any]


class OwnStep:
    """One update. Each call finds the optimizer as the first did, so that a count of steps rises only once.

    Pre-hooks run in the first call. Post-hooks are left to the caller, since the weights are not yet in the model.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._restore, self.calls = optimizer, ExitStack(), 0
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._attributes, self._shared = plain_attributes(optimizer), dict(plain_state(optimizer))

    def __enter__(self) -> Self:
        self._replace("state", plain_state(self._optimizer))
        self._replace("_optimizer_step_post_hooks", OrderedDict())
        for group in self._optimizer.param_groups:
            self._restore.callback(group.__setitem__, "params", group["params"])
        return self

    def __exit__(self, *_: Any) -> None:
        self._restore.close()

    def __call__(self, tensors: Sequence[StepTensor]) -> None:
        """Updates each tensor's weight in place, and replaces its state."""
        optimizer = self._optimizer
        if self.calls:
            self._rewind()
        self.calls += 1
        for group in optimizer.param_groups:
            group["params"] = []
        try:
            for tensor in tensors:
                optimizer.param_groups[tensor.group]["params"].append(tensor.weight)
                optimizer.state[tensor.weight] = tensor.state
            optimizer.step()
        finally:
            for tensor in tensors:
                tensor.state = optimizer.state.pop(tensor.weight, {})

    def _rewind(self) -> None:
        optimizer = self._optimizer
        self._replace("_optimizer_step_pre_hooks", OrderedDict())
        for name in plain_attributes(optimizer).keys() - self._attributes.keys():
            delattr(optimizer, name)
        vars(optimizer).update(self._attributes)
        mappings: list[Any] = [optimizer.state, *optimizer.param_groups]
        for mapping, earlier in zip(mappings, [self._shared, *self._groups], strict=True):
            mapping.clear()
            mapping.update(earlier)

    def _replace(self, name: str, value: Any) -> None:
        self._restore.callback(setattr, self._optimizer, name, getattr(self._optimizer, name))
        setattr(self._optimizer, name, value)


def plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the settings and counters that an optimizer keeps outside its groups."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, int | float | str | None)}
