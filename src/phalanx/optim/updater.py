"""Applies the script's optimizers to the fp32 master weights.

The optimizers stay live: their groups are read at every update. Their state lives in the shards.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from phalanx.distributed.layout import Shard
from phalanx.errors import UsageError
from phalanx.optim.adam import AdamPass, adam_settings
from phalanx.optim.fused import AdamSettings
from phalanx.optim.groups import Optimizers, is_fused
from phalanx.optim.probe import first_state
from phalanx.optim.state_guard import plain_state
from phalanx.runtime.storage import DiskStore, FlatBuffer, Stores


class Updater:
    def __init__(
        self, optimizers: Optimizers, rounds: Sequence[Sequence[Shard]], stores: Stores, model: Any = None
    ) -> None:
        """`rounds` holds the trainable shards, bucket by bucket."""
        self.optimizers, self._stores = optimizers, stores
        self._waiting: dict[Tensor, dict[str, Any]] = {}  # the state that frozen parameters came with
        self.follow(rounds, ())
        self._hooks: list[Any] = []
        self._stepping = False
        for optimizer in optimizers.all:
            optimizers.guard(optimizer, partial(self._holds_state, optimizer))
            self._hooks += [
                optimizer.register_step_pre_hook(self._refuse_step),
                optimizer.register_state_dict_pre_hook(_refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(_refuse_state_dict),
            ]

    def follow(self, rounds: Sequence[Sequence[Shard]], parameters: Collection[nn.Parameter]) -> None:
        """Updates these shards from now on, and moves the state that the optimizers have for them into them."""
        self._rounds = rounds
        self._shards: dict[Tensor, Shard] = {shard.parameter: shard for shards in rounds for shard in shards}
        self.optimizers.allow(parameters)
        for optimizer in self.optimizers.all:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    state = plain_state(optimizer).pop(parameter, None) or self._waiting.pop(parameter, None)
                    shard, device = self._shards.get(parameter), self._stores.update_device
                    if state and shard and not shard.state:
                        self._keep_state(shard, _shard_state(shard, state, optimizer, group, device))
                    elif state and not parameter.requires_grad:
                        self._waiting[parameter] = state

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.optimizers.unguard()
        self._rounds, self._shards, self._waiting = (), {}, {}

    @torch.no_grad()
    def update(self, rounds: Iterable[Sequence[Shard]], grad_scale: float) -> None:
        """Updates every shard that has a gradient, and fills the `copy` of every shard in `rounds`."""
        fused: dict[Shard, AdamSettings] = {}
        for optimizer in self.optimizers.all:
            own: dict[Shard, int] = {}  # by its own `step`, with the group's number
            for number, group in enumerate(optimizer.param_groups):
                shards = [self._shards[parameter] for parameter in group["params"] if parameter in self._shards]
                shards = [shard for shard in shards if shard.grad is not None and shard.master.numel]
                if is_fused(optimizer, group):
                    fused |= dict.fromkeys(shards, adam_settings(group))
                else:
                    own |= dict.fromkeys(shards, number)
            self._run_steps(optimizer, own, grad_scale)
        adam = AdamPass(self._rounds, fused, self._stores, grad_scale)
        for bucket in rounds:
            adam.update()
            for shard in bucket:
                if shard not in fused:
                    shard.refresh_copy(self._stores.update_device)
        for optimizer in self.optimizers.all:  # only now are the new weights in the model
            for hook in list(optimizer._optimizer_step_post_hooks.values()):
                hook(optimizer, (optimizer,), {})
        self.optimizers.step_schedulers()

    def _run_steps(self, optimizer: Optimizer, numbers: Mapping[Shard, int], grad_scale: float) -> None:
        """Calls the optimizer's own `step` on the master weights. Even with none, its hooks and scheduler see a step.

        State on disk comes a bucket at a time. Each call then finds the groups as the first did.
        """
        batches = [list(numbers)]
        if numbers and isinstance(self._stores.optimizer, DiskStore):
            batches = [found for shards in self._rounds if (found := [shard for shard in shards if shard in numbers])]
        before = [dict(group) for group in optimizer.param_groups]
        with ExitStack() as restore:

            def replace(owner: Any, name: str, value: Any) -> None:
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            replace(self, "_stepping", True)
            replace(optimizer, "state", plain_state(optimizer))
            replace(optimizer, "_optimizer_step_post_hooks", OrderedDict())
            for group in optimizer.param_groups:
                restore.callback(group.__setitem__, "params", group["params"])
            for index, batch in enumerate(batches):
                if index:
                    replace(optimizer, "_optimizer_step_pre_hooks", OrderedDict())
                    for group, settings in zip(optimizer.param_groups, before, strict=True):
                        group.clear()
                        group.update(settings)
                self._run_step(optimizer, {shard: numbers[shard] for shard in batch}, grad_scale)

    def _run_step(self, optimizer: Optimizer, numbers: Mapping[Shard, int], grad_scale: float) -> None:
        def opened(shard: Shard, value: Any) -> Any:
            return value.read(self._stores.update_device).view(shard.shape) if isinstance(value, FlatBuffer) else value

        masters = {shard: opened(shard, shard.master) for shard in numbers}
        for group in optimizer.param_groups:
            group["params"] = []
        try:
            for shard, master in masters.items():
                master.grad = opened(shard, shard.grad).float().mul_(grad_scale)
                optimizer.param_groups[numbers[shard]]["params"].append(master)
                optimizer.state[master] = {key: opened(shard, value) for key, value in shard.state.items()}
            optimizer.step()
        finally:
            states = [optimizer.state.pop(master, {}) for master in masters.values()]
        for (shard, master), state in zip(masters.items(), states, strict=True):
            shard.master.put(master)
            self._keep_state(shard, state)

    def _keep_state(self, shard: Shard, state: Mapping[str, Any]) -> None:
        """Moves per-element state to the optimizer's store. The rest is small, and stays as it is."""
        earlier, shard.state = shard.state, dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor) and key != "step" and value.shape == shard.shape:
                buffer = earlier.get(key)
                if not isinstance(buffer, FlatBuffer) or buffer.dtype != value.dtype:
                    buffer = self._stores.optimizer.allocate(value.numel(), value.dtype)
                buffer.put(value)
                shard.state[key] = buffer

    def _holds_state(self, optimizer: Optimizer) -> bool:
        members = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return any(self._shards[parameter].state for parameter in members if parameter in self._shards)

    def _refuse_step(self, *_: Any) -> None:
        if not self._stepping:
            raise UsageError("optimizer.step() would see no gradients; call engine.step() or engine.train_step()")


def _shard_state(
    shard: Shard, state: dict[str, Any], optimizer: Optimizer, group: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """Shards the state that an optimizer already has, from its constructor or from earlier training."""
    if any(isinstance(value, Tensor) and value.is_meta for value in state.values()):
        return first_state(optimizer, group, torch.zeros(shard.shape, device=device))
    cut = dict(state)
    for key, value in state.items():
        if isinstance(value, Tensor) and key != "step":
            placement = shard.placement
            value = placement.cut_whole(value, shard.part) if value.shape == placement.whole_shape else value
            cut[key] = value.to(device, torch.float32 if value.is_floating_point() else value.dtype)
    return cut


def _refuse_state_dict(*_: Any) -> None:
    raise UsageError(
        "the engine holds the optimizer's state in shards, so the optimizer's own state dict is empty; "
        "use engine.save() and engine.load()"
    )
