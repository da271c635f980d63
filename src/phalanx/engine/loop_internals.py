"""The internal interface for a loop that runs each step as other people's code, as Lightning does. It is not public."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.engine.internals import EngineInternals
from phalanx.model.batch import map_leaves
from phalanx.record import recorder
from phalanx.runtime.device import HOST
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, Stores

Keep = Callable[[Tensor], Tensor]  # returns a copy on the CPU


@dataclass(frozen=True)
class TrainingState:
    """What closing an engine drops: this rank's shards of the optimizer state, and what the steps have counted."""

    shards: dict[nn.Parameter, dict[str, Any]]
    counters: dict[str, Any]


class LoopInternals(EngineInternals):
    def require_same_batch(self, batch: Any) -> None:
        self._parts.executor.require_same_inputs(batch)

    @contextmanager
    def step(self, call: str) -> Iterator[None]:
        """Surrounds a step on every rank, whether it has samples or not."""
        with recorder.call(call, self._timeout):
            self.begin_step()
            yield

    @contextmanager
    def forward_pass(self, inputs: Any, *, validates: bool) -> Iterator[None]:
        """Surrounds the model and its loss. With several data ranks, they may synchronize before the backward pass."""
        parts = self._parts
        parts.wrappers.mixed_types.notice(inputs)
        scope = parts.executor.separate_forward_pass if parts.mesh.data_size > 1 else parts.executor.forward_pass
        with scope(), self.deferring_logits(), parts.wrappers.validating() if validates else nullcontext():
            yield

    def begin_evaluation(self, call: str) -> None:
        """Gives all ranks the same BatchNorm statistics. Collective."""
        with recorder.call(call, self._timeout):
            self._engine._norms.share_statistics(call)

    def clip_to(self, max_norm: float | None) -> None:
        self._parts.optimizer_step.max_norm = max_norm

    def masters_on_main(self, call: str, keep: Keep) -> dict[str, Any]:
        """Returns the state dict with the master weights in the model's own types. Collective.

        On other ranks than 0, the parameters are on the meta device.
        """
        parts, weights = self._parts, {}
        with self.step(call):
            state = parts.state.begin_reading(call)
            for parameter, (_, dtype) in parts.zero.registry.origins.items():
                whole = parts.zero.whole(parameter, dtype)
                weights[parameter] = keep(whole) if parts.mesh.rank == 0 else whole.to("meta")
        for name, entry in state.items():
            if isinstance(entry, Tensor):
                state[name] = weights[entry] if isinstance(entry, nn.Parameter) else entry.detach().to(HOST, copy=True)
        return state

    @torch.no_grad()
    def set_aside(self, keep: Keep) -> TrainingState:
        """Copies the training state to the CPU, so that a later engine with the same layout can save it."""
        store = Stores(HOST, "none", "none", None).device

        def copied(value: Any) -> Any:
            return MemoryBuffer(keep(value.read(HOST)), store) if isinstance(value, FlatBuffer) else value

        with self.gradients_aside():
            counters = self._parts.executor.state()
        shards = {shard.parameter: map_leaves(copied, shard.state) for shard in self._parts.zero.shards}
        return TrainingState(shards, counters)

    def take_up(self, state: TrainingState) -> None:
        """Takes the state of `set_aside`. The engine can then save, but must not train."""
        self._parts.executor.restore(state.counters)
        for shard in self._parts.zero.shards:
            shard.state = state.shards.get(shard.parameter, {})
