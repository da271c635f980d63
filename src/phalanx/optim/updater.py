"""Applies the script's optimizers to the fp32 master weights.

The optimizers stay live: their groups are read at every update. Their state lives in the shards.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from phalanx.distributed.layout import Placement, Shard
from phalanx.distributed.whole_state import WHOLE_KEY, WholeState
from phalanx.errors import UsageError
from phalanx.optim.adam import AdamPass, adam_settings
from phalanx.optim.fused import AdamSettings, takes_scale_on_device
from phalanx.optim.groups import Method, Optimizers
from phalanx.optim.muon import muon_update
from phalanx.optim.own_step import OwnStep, StepTensor
from phalanx.optim.owners import Owners, ShardedWeights
from phalanx.optim.probe import first_state
from phalanx.optim.state_guard import plain_state
from phalanx.record import recorder
from phalanx.runtime.storage import DiskStore, FlatBuffer, Stores
from phalanx.runtime.torch_private import global_optimizer_pre_hooks


class Updater:
    def __init__(
        self, optimizers: Optimizers, rounds: Sequence[Sequence[Shard]], stores: Stores, model: ShardedWeights
    ) -> None:
        """`rounds` holds the trainable shards, bucket by bucket."""
        self.optimizers, self._stores = optimizers, stores
        self._owners = Owners(model)
        self._loads: Counter[int] = Counter()  # the elements whose state each owner holds whole
        self._waiting: dict[Tensor, dict[str, Any]] = {}  # the state that frozen parameters came with
        self.follow(rounds, ())
        self._hooks: list[Any] = []
        self._stepping = False
        optimizers.before_load = self._choose_owners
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
        self._choose_owners()
        for optimizer in self.optimizers.all:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    state = plain_state(optimizer).pop(parameter, None) or self._waiting.pop(parameter, None)
                    shard, device = self._shards.get(parameter), self._stores.update_device
                    if state and shard and (whole := shard.state.get(WHOLE_KEY)):
                        whole.has_begun, shard = True, whole.kept
                    if state and shard and not shard.state:
                        self._keep_state(shard, _shard_state(shard, state, optimizer, group, device))
                    elif state and not parameter.requires_grad:
                        self._waiting[parameter] = state

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.optimizers.unguard()
        self.optimizers.before_load = lambda: None
        self._rounds, self._shards, self._waiting = (), {}, {}
        del self._owners  # which holds the buckets

    @torch.no_grad()
    def update(self, rounds: Iterable[Sequence[Shard]], grad_scale: float) -> None:
        """Updates every shard that has a gradient, and fills the `copy` of every shard in `rounds`. Collective."""
        self._choose_owners()
        fused: dict[Shard, AdamSettings] = {}
        muon: dict[Shard, dict[str, Any]] = {}
        for optimizer in self.optimizers.all:
            own: dict[Shard, int] = {}  # by its own `step`, with the group's number
            whole: dict[Shard, int] = {}
            for number, group in enumerate(optimizer.param_groups):
                shards = self._with_gradients(group)
                filled = [shard for shard in shards if shard.master.numel]  # an empty one still joins collectives
                match self.optimizers.method(optimizer, number):
                    case Method.ADAM:
                        fused |= dict.fromkeys(filled, adam_settings(group))
                    case Method.MUON:
                        muon |= dict.fromkeys(self._in_model_order(shards), group)
                    case Method.ON_SHARDS:
                        own |= dict.fromkeys(filled, number)
                    case Method.AT_OWNERS:
                        whole |= dict.fromkeys(self._in_model_order(shards), number)
            self._run_steps(optimizer, own, whole, grad_scale)
        muon_update(muon, self._owners, self._stores, grad_scale)
        self._run_adam(rounds, fused, grad_scale)
        self._after_update()

    def can_decide_on_device(self) -> bool:
        """Whether `launch` can make the whole update, and no hook of the script's must see the weights before it."""
        optimizers = self.optimizers
        return (
            not global_optimizer_pre_hooks
            and all(
                len(optimizer._optimizer_step_pre_hooks) == 1 and optimizers.method(optimizer, number) is Method.ADAM
                for optimizer in optimizers.all
                for number in range(len(optimizer.param_groups))
            )
            and takes_scale_on_device(self._stores.update_device, self._stores.moments)
        )

    @torch.no_grad()
    def launch(self, rounds: Iterable[Sequence[Shard]], grad_scale: Tensor) -> Callable[[], None]:
        """Runs Adam with a factor on the device. If that is NaN, it only fills the copies. Collective.

        Once the host knows which it was, it calls `conclude`, or else the result, which takes back the step counts.
        """
        fused: dict[Shard, AdamSettings] = {}
        for group in (group for optimizer in self.optimizers.all for group in optimizer.param_groups):
            filled = (shard for shard in self._with_gradients(group) if shard.master.numel)
            fused |= dict.fromkeys(filled, adam_settings(group))
        return self._run_adam(rounds, fused, grad_scale).undo_counts

    @torch.no_grad()
    def conclude(self) -> None:
        """Lets the optimizers' hooks and schedulers see the update that `launch` made."""
        for optimizer in self.optimizers.all:
            self._run_steps(optimizer, {}, {}, 1.0)
        self._after_update()

    def _with_gradients(self, group: Mapping[str, Any]) -> list[Shard]:
        return [shard for shard in map(self._shards.get, group["params"]) if shard and shard.grad is not None]

    def _run_adam(
        self, rounds: Iterable[Sequence[Shard]], fused: Mapping[Shard, AdamSettings], grad_scale: float | Tensor
    ) -> AdamPass:
        adam = AdamPass(self._rounds, fused, self._stores, grad_scale)
        for bucket in rounds:
            adam.update()
            for shard in bucket:
                if shard not in fused:
                    shard.refresh_copy(self._stores.update_device)
        return adam

    def _after_update(self) -> None:
        for optimizer in self.optimizers.all:  # only now are the new weights in the model
            for hook in list(optimizer._optimizer_step_post_hooks.values()):
                hook(optimizer, (optimizer,), {})
        self.optimizers.step_schedulers()

    def _in_model_order(self, shards: Collection[Shard]) -> list[Shard]:
        """A script that makes a group from a set may order it differently on each rank."""
        wanted = set(shards)
        return [shard for shard in self._shards.values() if shard in wanted]

    def _choose_owners(self) -> None:
        """Gives an owner to each new parameter that needs one. Frozen ones count, since a checkpoint may have state."""
        members = self.optimizers.members_by(Method.AT_OWNERS)
        new = [s for s in self._owners.model.shards if s.parameter in members and WHOLE_KEY not in s.state]
        sizes = {shard: math.prod(shard.placement.whole_shape) for shard in new}
        for shard, owner in self._owners.assign(sizes, self._loads).items():
            kept = None
            if self._owners.route(shard, owner).ends_here:
                placement = Placement(shard.placement.names, shard.placement.whole_shape, 1)
                kept = Shard(shard.parameter, placement, 0, self._stores.device.allocate(0, torch.float32))
            shard.state = {WHOLE_KEY: WholeState(owner, kept)}

    def _run_steps(
        self, optimizer: Optimizer, own: Mapping[Shard, int], whole: Mapping[Shard, int], grad_scale: float
    ) -> None:
        """Calls the optimizer's own `step` on master weights. Even with none, its hooks and scheduler see a step."""
        self._stepping = True
        try:
            with OwnStep(optimizer) as step:
                for batch in self._batches(own):
                    self._step_shards(step, {shard: own[shard] for shard in batch}, grad_scale)
                self._step_at_owners(step, whole, grad_scale)
                if not step.calls:
                    step([])
        finally:
            self._stepping = False

    def _batches(self, shards: Collection[Shard]) -> Iterator[list[Shard]]:
        """State on disk comes a bucket at a time."""
        if isinstance(self._stores.optimizer, DiskStore):
            yield from filter(None, ([shard for shard in bucket if shard in shards] for bucket in self._rounds))
        elif shards:
            yield list(shards)

    def _step_shards(self, step: OwnStep, numbers: Mapping[Shard, int], grad_scale: float) -> None:
        tensors = {
            shard: self._step_tensor(shard, number, self._opened(shard, shard.master), self._grad(shard, grad_scale))
            for shard, number in numbers.items()
        }
        step(list(tensors.values()))
        for shard, tensor in tensors.items():
            shard.master.put(tensor.weight)
            self._keep_state(shard, tensor.state)

    def _step_at_owners(self, step: OwnStep, numbers: Mapping[Shard, int], grad_scale: float) -> None:
        """Sends weights and gradients to the ranks that hold their state, and the new weights back. Collective."""
        owners = self._owners
        states: dict[Shard, WholeState] = {shard: shard.state[WHOLE_KEY] for shard in numbers}
        largest_first = sorted(numbers, key=lambda shard: -math.prod(shard.placement.whole_shape))
        for routes in owners.rounds(owners.route(shard, states[shard].owner) for shard in largest_first):
            sent = [route for route in routes if route.sends]
            grads = owners.gather({route: self._grad(route.shard, grad_scale) for route in sent})
            weights = owners.gather({route: self._opened(route.shard, route.shard.master) for route in sent})
            keepers = {route: kept for route in weights if (kept := states[route.shard].kept)}
            tensors = {
                route: self._step_tensor(kept, numbers[route.shard], weights[route], grads.pop(route))
                for route, kept in keepers.items()
            }
            if tensors:
                step(list(tensors.values()))
                recorder.progress()
            for route, kept in keepers.items():
                self._keep_state(kept, tensors[route].state)
                weights[route] = tensors.pop(route).weight.detach()
            for shard, weight in owners.scatter(routes, weights, torch.float32):
                states[shard].has_begun = True
                if shard.master.numel:
                    shard.master.put(weight.to(self._stores.update_device))

    def _step_tensor(self, keeper: Shard, number: int, weight: Tensor, grad: Tensor) -> StepTensor:
        weight = weight.to(self._stores.update_device)
        weight.grad = grad.to(weight.device)
        return StepTensor(number, weight, {key: self._opened(keeper, value) for key, value in keeper.state.items()})

    def _grad(self, shard: Shard, grad_scale: float) -> Tensor:
        return self._opened(shard, shard.grad).float().mul_(grad_scale)

    def _opened(self, shard: Shard, value: Any) -> Any:
        if not isinstance(value, FlatBuffer):
            return value
        if not value.numel:
            return torch.empty(shard.shape, dtype=value.dtype, device=self._stores.update_device)
        return value.read(self._stores.update_device).view(shard.shape)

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
        states = (self._shards[parameter].state for parameter in members if parameter in self._shards)
        return any(state[WHOLE_KEY].has_begun if WHOLE_KEY in state else state for state in states)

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
