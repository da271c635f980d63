"""The script's optimizers and schedulers, which stay live: what they may be, and what they hold besides shards."""

import inspect
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam, AdamW, Muon, Optimizer, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from phalanx.errors import UsageError, warn
from phalanx.optim.foreign import check_bitsandbytes, is_bitsandbytes_adam
from phalanx.optim.muon_adamw import MuonWithAdamW
from phalanx.optim.probe import is_elementwise, is_per_tensor
from phalanx.optim.state_guard import HELD_STATE, StateGuard, plain_state
from phalanx.runtime.torch_private import tree_map_only

_SHARED_SETTINGS = ("lr", "betas", "eps", "momentum", "weight_decay")
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")  # the last three belong to the machine
_STEPPED_TWICE = (
    "the script steps a scheduler that the engine also steps after every update; remove that call, or do not give the "
    "scheduler to the engine"
)

Names = Mapping[nn.Parameter, tuple[str, ...]]


class Method(Enum):
    """How a parameter group is updated."""

    ADAM = auto()  # by the fused kernel
    MUON = auto()  # on shards, with each matrix orthogonalised by one rank
    ON_SHARDS = auto()  # by its own `step`, on whatever part of each tensor a rank holds
    AT_OWNERS = auto()  # by its own `step`, with each tensor whole on one rank


class Optimizers:
    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        parameters: Collection[nn.Parameter],
        *,
        in_parts: bool,
        moments: str = "fp32",
    ) -> None:
        """The model is `in_parts` unless one call of `step` can see all of it. `moments` is `optimizer_state`."""
        self.all: list[Optimizer] = _listed(optimizer)
        self.schedulers = _listed(scheduler)
        self._parameters, self._in_parts, self._moments = set(parameters), in_parts, moments
        self._probed: dict[tuple[Optimizer, int], Method] = {}  # by the group's number
        self.before_load: Callable[[], None] = lambda: None
        self._scheduled: dict[int, int] = {}  # where the last update left each scheduler
        self.allows_extra_scheduler_steps = False
        self._guards: dict[Any, StateGuard] = {}
        for each in self.all:
            _check_optimizer(each)
            check_bitsandbytes(each, is_fused=self._is_replaced(each), in_parts=in_parts)
        for each in self.schedulers:
            if isinstance(each, ReduceLROnPlateau):
                raise UsageError("ReduceLROnPlateau needs a metric: step it yourself, and give the engine no scheduler")
            if getattr(each, "optimizer", None) not in (*self.all, None):
                raise UsageError("the scheduler belongs to another optimizer than the engine's")
        self.check_groups()

    @property
    def lr(self) -> float:
        return float(self.all[0].param_groups[0].get("lr") or 0)

    @property
    def settings(self) -> str:
        """A short text that differs between ranks whose groups would update differently."""
        groups = [group for optimizer in self.all for group in optimizer.param_groups]
        values = [[len(group["params"]), *map(group.get, _SHARED_SETTINGS)] for group in groups]
        text = repr(tree_map_only(Tensor, Tensor.tolist, values))
        return f"a first learning rate of {self.lr:g} (checksum of all groups {zlib.crc32(text.encode()):08x})"

    def allow(self, parameters: Collection[nn.Parameter]) -> None:
        self._parameters.update(parameters)

    @property
    def members(self) -> set[Tensor]:
        return {p for optimizer in self.all for group in optimizer.param_groups for p in group["params"]}

    def members_by(self, method: Method) -> set[Tensor]:
        return {
            parameter
            for optimizer in self.all
            for number, group in enumerate(optimizer.param_groups)
            if self.method(optimizer, number) is method
            for parameter in group["params"]
        }

    def method(self, optimizer: Optimizer, number: int) -> Method:
        """Returns how a group is updated, or refuses it."""
        group, kind = optimizer.param_groups[number], type(optimizer)
        is_muon = kind is Muon or (kind is MuonWithAdamW and group["use_muon"])
        is_adam = kind in (Adam, AdamW, MuonWithAdamW) and not (is_muon or group["amsgrad"] or group["maximize"])
        if is_adam or self._is_replaced(optimizer):
            return Method.ADAM
        which = f"group {number} of {kind.__name__}"
        if self._moments != "fp32":
            raise UsageError(
                f"optimizer_state: {self._moments} is a form of Adam's two moments, so it cannot apply to {which}; use "
                "torch.optim.AdamW or Adam, without amsgrad or maximize, or leave optimizer_state at fp32"
            )
        if is_muon:
            return Method.MUON
        if (optimizer, number) not in self._probed:
            self._probed[optimizer, number] = _probe(optimizer, group, which) if self._in_parts else Method.ON_SHARDS
        return self._probed[optimizer, number]

    def step_schedulers(self) -> None:
        for number, scheduler in enumerate(self.schedulers):
            scheduler.step()
            if isinstance(position := getattr(scheduler, "last_epoch", None), int):
                self._scheduled[number] = position

    def _check_schedulers(self) -> None:
        for number, position in self._scheduled.items():
            if self.schedulers[number].last_epoch == position + 1:
                if not self.allows_extra_scheduler_steps:
                    raise UsageError(_STEPPED_TWICE)
                warn(_STEPPED_TWICE)

    def guard(self, optimizer: Any, holds_state: Callable[[], bool]) -> None:
        optimizer.state = self._guards[optimizer] = StateGuard(optimizer.state, holds_state)

    def unguard(self) -> None:
        while self._guards:
            optimizer, guard = self._guards.popitem()
            optimizer.state = guard.plain

    def check_groups(self) -> None:
        """Validates the parameter groups. A script may add one at any time, so this runs before every step."""
        self._check_schedulers()
        for guarded, guard in self._guards.items():
            if guarded.state is not guard:
                guarded.state = guard
                raise UsageError(HELD_STATE)
        seen: set[Tensor] = set()
        for optimizer in self.all:
            for number, group in enumerate(optimizer.param_groups):
                which = f"group {number} of {type(optimizer).__name__}"
                if not self._parameters.issuperset(group["params"]):
                    raise UsageError(f"{which} holds a parameter that is not the model's; register it in the model")
                if not seen.isdisjoint(group["params"]):
                    raise UsageError(f"{which} holds a parameter that another optimizer also updates")
                seen.update(group["params"])
                if self.method(optimizer, number) is Method.MUON:
                    dims = (2,) if type(optimizer) is Muon else (2, 3)
                    if any(parameter.dim() not in dims for parameter in group["params"]):
                        raise UsageError(f"{which} holds a parameter that is not a matrix; give that one to AdamW")

    def state(self, names: Names) -> dict[str, Any]:
        return {
            "outline": self._outline(names),
            "groups": [[_settings(group) for group in optimizer.param_groups] for optimizer in self.all],
            "shared": [dict(plain_state(optimizer)) for optimizer in self.all],  # what belongs to no parameter
            "schedulers": [_without_code(scheduler.state_dict()) for scheduler in self.schedulers],
        }

    def check_state(self, state: Mapping[str, Any], names: Names) -> None:
        saved, ours = state["outline"], self._outline(names)
        if saved["kinds"] != ours["kinds"]:
            message = f"it was trained with {saved['kinds']}, and this engine has {ours['kinds']}"
            if len(saved["members"]) > len(ours["members"]):
                message += "; add groups that the run added before loading"
            raise UsageError(message)
        for name in {**saved["members"], **ours["members"]}:
            then, now = (outline["members"].get(name, "no group") for outline in (saved, ours))
            if then != now:
                raise UsageError(f"it trained {name} in {then}, and this engine has it in {now}")
        self.before_load()

    def restore(self, state: Mapping[str, Any]) -> None:
        for optimizer, groups, shared in zip(self.all, state["groups"], state["shared"], strict=True):
            plain_state(optimizer).update(shared)
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                group.update(settings)
        self._scheduled.clear()
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)

    def _outline(self, names: Names) -> dict[str, Any]:
        kinds = [f"{self._kind(each)} (groups: {len(each.param_groups)})" for each in self.all]
        kinds += [type(each).__name__ for each in self.schedulers] or ["no scheduler"]
        members = {
            names[parameter][0]: f"group {number} of optimizer {index}"
            for index, optimizer in enumerate(self.all)
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        return {"kinds": " and ".join(kinds), "members": members}

    def _kind(self, optimizer: Optimizer) -> str:
        return "bitsandbytes' Adam under optimizer_state" if self._is_replaced(optimizer) else type(optimizer).__name__

    def _is_replaced(self, optimizer: Optimizer) -> bool:
        """Whether the engine's AdamW, with its own small state, runs in place of bitsandbytes'."""
        return self._moments != "fp32" and is_bitsandbytes_adam(optimizer)


def _probe(optimizer: Optimizer, group: dict[str, Any], which: str) -> Method:
    if is_elementwise(optimizer, group):
        return Method.ON_SHARDS
    if is_per_tensor(optimizer, group):
        return Method.AT_OWNERS
    raise UsageError(
        f"{which} could not be shown to update each tensor on its own, and in this layout no call of its step sees "
        "them all. If it clips by the global norm, turn that off and set clip_grad_norm; otherwise use zero.stage 0, "
        "with no pipeline, tensor parallelism or offload to disk"
    )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return _without_code({key: value for key, value in group.items() if key not in _NOT_SETTINGS})


def _without_code(state: Any) -> Any:
    """Drops functions and optimizers from a state, since the script makes them again."""
    if isinstance(state, dict) and type(state) is dict:
        return {key: _without_code(value) for key, value in state.items() if not _is_code(value)}
    return [_without_code(item) for item in state] if isinstance(state, list) else state


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, Optimizer)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [] if value is None else [value]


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
