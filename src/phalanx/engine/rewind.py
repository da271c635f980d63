"""Undoes the side effects of code that the engine runs more often than the script would: a loss, or a whole step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.read_only import ReadOnlyParameters
from phalanx.model.router_loss import in_trial
from phalanx.parallel.pipeline.replay.snapshot import Snapshot, leaves, snapshot_variables
from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.runtime.rng import keep_generators

_STATE_ELEMENTS = 2**20  # a larger tensor in a variable is taken for data, which forward leaves alone


class Rewind:
    def __init__(self, model: nn.Module, loss_fn: Any, device: torch.device, owners: Sequence[object] = ()) -> None:
        """All attributes of the `owners` are kept too, apart from data sets."""
        self._model, self._loss_fn, self._device, self._owners = model, loss_fn, device, owners

    def keep_all(self) -> Callable[[], None]:
        """Returns a function that restores all generators, the buffers, and the model's and loss's Python variables."""
        variables = Variables(self._model, self._loss_fn)
        tables = [vars(owner) for owner in self._owners]
        owned = [value for table in tables for name, value in table.items() if not name.endswith("dataset")]
        held, of_owners = snapshot_variables(variables), Snapshot(owned, variables.is_user_object)
        of_owners.add_tables(tables)
        values = [*owned, *(value for scope in variables.scopes for value in scope.read().values())]
        found = (leaf for value in values for _, leaf in leaves(value, variables.is_whole))
        small = (leaf for leaf in found if type(leaf) is Tensor and leaf.numel() <= _STATE_ELEMENTS)
        tensors = TensorValues((*self._model.buffers(), *small))
        restore_generators = keep_generators(self._device)

        def restore() -> None:
            tensors.restore()
            held.restore()
            of_owners.restore()
            restore_generators()

        return restore

    @contextmanager
    def afterwards(self) -> Iterator[None]:
        restore, token = self.keep_all(), in_trial.set(True)
        try:
            with ReadOnlyParameters():
                yield
        finally:
            in_trial.reset(token)
            restore()
