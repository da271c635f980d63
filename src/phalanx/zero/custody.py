"""Takes a model's parameters into an engine's keeping, guards them against the script's habits, and returns them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass

from phalanx.errors import UsageError
from phalanx.zero.bucket import Bucket
from phalanx.zero.gatherer import Gatherer
from phalanx.zero.parameters import GradientGuard, StandIn, WholeParameter, hollow


class Custody:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self.origins = {p: (p.device, p.dtype) for p in model.parameters()}
        self._buffer_origins = {name: buffer.device for name, buffer in model.named_buffers()}
        self._frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
        self._guards: dict[nn.Parameter, Tensor] = {}
        self._homes: dict[nn.Parameter, Tensor] = {}  # stages 0 to 2: each one's place in its bucket
        self._versions: dict[nn.Parameter, int] = {}
        self._touched: set[nn.Parameter] = set()
        self._hooks: list[Any] = []
        self._held_class: type = nn.Parameter
        self._state_dict_allowed = False
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)

    def take(self, bucket: Bucket) -> None:
        """Moves the parameters' values into the bucket, freeing the originals."""
        for index, parameter in enumerate(bucket.parameters):
            bucket.load(index, parameter.detach())
            parameter.grad = None
            if bucket.stage == 3:
                parameter.data = hollow(parameter, bucket.dtype, self._device)
            else:
                parameter.data = self._homes[parameter] = bucket.packing.whole(bucket.values, index)
            if bucket.shards:
                self._guards[parameter] = hollow(parameter, bucket.dtype, self._device).as_subclass(GradientGuard)

    def guard(self, gatherer: Gatherer | None) -> None:
        if gatherer is None:
            self._held_class = type("Parameter", (WholeParameter,), {"on_touch": self._touched.add})
        else:
            methods = {"read": gatherer.read, "check_unchanged": gatherer.check_unchanged}
            self._held_class = type("Parameter", (StandIn,), methods)
            owners = [module for module in self._model.modules() if next(module.parameters(False), None) is not None]
            self._hooks = [module.register_state_dict_pre_hook(self._refuser()) for module in owners]
        for parameter in self.origins:
            parameter.__class__ = self._held_class
        self.inspect(holds_gradients=False)
        self.mark_changed()

    def inspect(self, *, holds_gradients: bool) -> None:
        """Refuses what the script has done to the parameters and the engine cannot follow."""
        self._require_same_parameters()
        with DisableTorchFunctionSubclass():
            for name, parameter in self._frozen.items():
                if parameter.requires_grad:
                    raise UsageError(
                        f"parameter {name} was frozen when the engine was built, and has no gradient buffer; "
                        "close the engine and build a new one to train it"
                    )
            for parameter, guard in self._guards.items():
                if parameter.grad is not guard:
                    if holds_gradients or parameter.grad is not None:
                        raise UsageError(
                            "`.grad` was reset or assigned, as by optimizer.zero_grad(), but the engine holds the "
                            "gradients; call engine.zero_grad() to discard them"
                        )
                    parameter.grad = guard

    def displaced(self) -> list[nn.Parameter]:
        """Those that point at other memory: by `.data =`, to swap in averaged weights, or by cuDNN's RNNs."""
        return [p for p, home in self._homes.items() if (p.data_ptr(), p.stride()) != (home.data_ptr(), home.stride())]

    @torch.no_grad()
    def reclaim(self) -> None:
        """Before the weights are written: moves displaced values home. Until then, a swap can still be undone."""
        for parameter in self.displaced():
            parameter.data = self._homes[parameter].copy_(parameter.clone())

    def adopt_edits(self, buckets: Sequence[Bucket]) -> None:
        """Stages 0 to 2: what the script wrote into a parameter must reach its master, or the update undoes it."""
        for bucket in buckets:
            if bucket.stage < 3 and bucket.master is not bucket.values:
                for index, shard in enumerate(bucket.shards):
                    if shard.parameter in self._touched or shard.parameter._version != self._versions[shard.parameter]:
                        bucket.adopt(index)

    def mark_changed(self) -> None:
        """After the engine wrote the weights: a graph built on the old ones must fail, as in plain PyTorch."""
        self._touched.clear()
        with DisableTorchFunctionSubclass():
            torch.autograd.graph.increment_version(list(self._guards))
            self._versions = {parameter: parameter._version for parameter in self._guards}

    def state_entries(self) -> dict[str, Any]:
        """The model's state dict, with the parameter objects themselves."""
        self._require_same_parameters()
        self._state_dict_allowed = True
        try:
            return self._model.state_dict(keep_vars=True)
        finally:
            self._state_dict_allowed = False

    def give_back(self, values: Mapping[nn.Parameter, Tensor] | None) -> None:
        """Makes the parameters plain again, as they came. Without `values`, stand-ins have nothing to become."""
        for hook in self._hooks:
            hook.remove()
        for parameter in self._guards:
            parameter.grad = None
        if issubclass(self._held_class, StandIn):  # a class is freed only by the collector, and these hold the buckets
            self._held_class.read = _refuse_read
            self._held_class.check_unchanged = lambda: None
            if values is None:
                return
        for parameter, (device, dtype) in self.origins.items():
            parameter.__class__ = nn.Parameter
            parameter.data = (parameter.data if values is None else values[parameter]).to(device, dtype)
        for name, buffer in self._model.named_buffers():
            buffer.data = buffer.data.to(self._buffer_origins.get(name, buffer.device))

    def _require_same_parameters(self) -> None:
        for name, parameter in self._model.named_parameters():
            if parameter not in self.origins:
                raise UsageError(
                    f"parameter {name} was added or replaced after the engine was built, so it would never train; "
                    "change the model first, or close the engine and build a new one"
                )

    def _refuser(self) -> Callable[..., None]:
        def refuse(*_: Any) -> None:
            if not self._state_dict_allowed:
                raise UsageError(
                    "under ZeRO-3 each rank holds only a part of the weights, so state_dict() and save_pretrained() "
                    "cannot work; call engine.full_state_dict() or engine.export(folder) on every rank"
                )

        return refuse


def _refuse_read(_: nn.Parameter) -> NoReturn:
    raise UsageError("this model's weights were sharded by an engine that was closed by an error; build it again")
