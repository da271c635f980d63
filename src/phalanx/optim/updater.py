"""Applies the script's optimizers to the fp32 masters.

The optimizers stay live: their groups are read at every update. Their state lives here, by shard.
"""

import inspect
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from phalanx.errors import UsageError
from phalanx.layout import Shard
from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.optim.probe import is_elementwise

_SHARED_SETTINGS = ("lr", "betas", "eps", "momentum", "weight_decay")


class Updater:
    def __init__(self, optimizer: Any, scheduler: Any, parameters: Collection[nn.Parameter], *, sharded: bool) -> None:
        """Only checks; `attach` takes over."""
        self._optimizers, self._schedulers = _listed(optimizer), _listed(scheduler)
        self._parameters, self._sharded = set(parameters), sharded
        self._shards: dict[Tensor, Shard] = {}
        self._state: defaultdict[Tensor, Any] = defaultdict(dict)  # by master
        self._probed: dict[Optimizer, int] = {}  # how many of its groups
        self._hooks: list[Any] = []
        self._stepping = False
        for each in self._optimizers:
            _check_optimizer(each)
        for each in self._schedulers:
            if isinstance(each, ReduceLROnPlateau):
                raise UsageError("ReduceLROnPlateau needs a metric: step it yourself, and give the engine no scheduler")
            if getattr(each, "optimizer", None) not in (*self._optimizers, None):
                raise UsageError("the scheduler belongs to another optimizer than the engine's")
        self.check_groups()

    def attach(self, shards: Sequence[Shard]) -> None:
        self._shards = {shard.parameter: shard for shard in shards}
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                if shard := self._shards.get(parameter):
                    self._state[shard.master] = {key: _cut_state(shard, key, value) for key, value in state.items()}
            optimizer.state.clear()
            self._hooks += [
                optimizer.register_step_pre_hook(self._refuse_step),
                optimizer.register_state_dict_pre_hook(_refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(_refuse_state_dict),
            ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def lr(self) -> float:
        return float(self._optimizers[0].param_groups[0].get("lr") or 0)

    @property
    def settings(self) -> str:
        """A short text that differs between ranks whose groups would update differently."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        values = [[len(group["params"]), *map(group.get, _SHARED_SETTINGS)] for group in groups]
        text = repr(tree_map_only(Tensor, Tensor.tolist, values))
        return f"a first rate of {self.lr:g} (checksum of all groups {zlib.crc32(text.encode()):08x})"

    def check_groups(self) -> None:
        """Groups may be added at any time, so this runs before every step."""
        seen: set[Tensor] = set()
        for optimizer in self._optimizers:
            for number, group in enumerate(optimizer.param_groups):
                which = f"group {number} of {type(optimizer).__name__}"
                if not self._parameters.issuperset(group["params"]):
                    raise UsageError(f"{which} holds a parameter that is not the model's; register it in the model")
                if not seen.isdisjoint(group["params"]):
                    raise UsageError(f"{which} holds a parameter that another optimizer also updates")
                seen.update(group["params"])
                if self._sharded and number >= self._probed.get(optimizer, 0):
                    if not _is_fused(optimizer, group) and not is_elementwise(optimizer, group):
                        raise UsageError(
                            f"{which} could not be shown to update each element on its own, so it may give other "
                            "results on shards; use zero.stage 0"
                        )
                    self._probed[optimizer] = number + 1

    @torch.no_grad()
    def update(self, rounds: Iterable[Sequence[Shard]], grad_scale: float) -> None:
        """Updates every shard that has a gradient, and fills the `copy` of every shard in `rounds`."""
        fused: dict[Shard, AdamSettings] = {}
        for optimizer in self._optimizers:
            by_itself = []
            for group in optimizer.param_groups:
                shards = [self._shards[parameter] for parameter in group["params"] if parameter in self._shards]
                shards = [shard for shard in shards if shard.grad is not None and shard.master.numel()]
                if _is_fused(optimizer, group):
                    fused |= dict.fromkeys(shards, _adam_settings(group))
                    shards = []
                by_itself.append(shards)
            self._run_step(optimizer, by_itself, grad_scale)
        for bucket in rounds:
            batches: defaultdict[AdamSettings, list[AdamSlice]] = defaultdict(list)
            for shard in bucket:
                if shard in fused:
                    batches[fused[shard]].append(self._next_adam_slice(shard))
                elif shard.copy is not None:
                    shard.copy.copy_(shard.master)
            for settings, slices in batches.items():
                adam_update(slices, settings, grad_scale)
        for optimizer in self._optimizers:  # only now are the new weights in the model
            for hook in list(optimizer._optimizer_step_post_hooks.values()):
                hook(optimizer, (optimizer,), {})
        for scheduler in self._schedulers:
            scheduler.step()

    def _next_adam_slice(self, shard: Shard) -> AdamSlice:
        state = self._state[shard.master]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(shard.master), exp_avg_sq=torch.zeros_like(shard.master))
        state["step"] = int(state["step"]) + 1
        assert shard.grad is not None
        return AdamSlice(shard.master, state["exp_avg"], state["exp_avg_sq"], shard.grad, shard.copy, state["step"])

    def _run_step(self, optimizer: Optimizer, groups: list[list[Shard]], grad_scale: float) -> None:
        """The optimizer's own `step`, on masters. Even with none, its hooks and its scheduler see a step."""
        parameters, state = [group["params"] for group in optimizer.param_groups], optimizer.state
        post_hooks, optimizer._optimizer_step_post_hooks = optimizer._optimizer_step_post_hooks, OrderedDict()
        try:
            for group, shards in zip(optimizer.param_groups, groups, strict=True):
                group["params"] = [shard.master for shard in shards]
                for shard in shards:
                    assert shard.grad is not None
                    shard.master.grad = shard.grad.float().mul_(grad_scale)
            optimizer.state, self._stepping = self._state, True
            optimizer.step()
        finally:
            optimizer.state, optimizer._optimizer_step_post_hooks, self._stepping = state, post_hooks, False
            for group, own, shards in zip(optimizer.param_groups, parameters, groups, strict=True):
                group["params"] = own
                for shard in shards:
                    shard.master.grad = None

    def _refuse_step(self, *_: Any) -> None:
        if not self._stepping:
            raise UsageError("optimizer.step() would see no gradients; call engine.step() or engine.train_step()")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"the optimizer should be a torch.optim.Optimizer or a list of them, not {name}")
    if isinstance(optimizer, SparseAdam):
        raise UsageError("SparseAdam needs sparse gradients, and the engine's are dense; use Adam")
    if all(callable(getattr(optimizer, method, None)) for method in ("train", "eval")):
        raise UsageError(f"{name}.eval() swaps the weights for averages in its state, which the engine holds in shards")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UsageError(f"{name} needs a closure that runs the model again, which the engine cannot give it")


def _is_fused(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    return type(optimizer) in (Adam, AdamW) and not (group["amsgrad"] or group["maximize"])


def _adam_settings(group: dict[str, Any]) -> AdamSettings:
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    lr, beta1, beta2, eps, weight_decay = map(float, numbers)
    return AdamSettings(lr, beta1, beta2, eps, weight_decay, decoupled=group["decoupled_weight_decay"])


def _cut_state(shard: Shard, key: str, value: Any) -> Any:
    """State that an optimizer already has, from its constructor or from earlier training."""
    if not isinstance(value, Tensor) or key == "step":
        return value
    if value.shape == shard.placement.shape:
        value = shard.placement.cut(value, shard.part)
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    return value.to(shard.master.device, dtype).clone(memory_format=torch.contiguous_format)


def _refuse_state_dict(*_: Any) -> None:
    raise UsageError(
        "the engine holds the optimizer's state in shards, so the optimizer's own state dict is empty; "
        "load one before building the engine, and save weights with engine.export()"
    )
