"""Takes over a model's parameters while an engine is open, follows the script's edits, and gives them back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import TensorSplit
from phalanx.errors import UsageError
from phalanx.model.outline import ModelOutline
from phalanx.model.quantization import BlockCodec
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.gatherer import Gatherer
from phalanx.parallel.zero.parameters import (
    EmptyParameter,
    GradientGuard,
    QuantizedParameter,
    RemoteParameter,
    ShardedParameter,
    WholeParameter,
    exchange,
    storageless_like,
)
from phalanx.parallel.zero.widener import Widener
from phalanx.runtime.device import HOST
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass, has_python_dispatch


class ParamRegistry:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtypes: Mapping[nn.Parameter, torch.dtype],
        splits: Mapping[nn.Parameter, TensorSplit] | None = None,
        codecs: Mapping[nn.Parameter, BlockCodec] | None = None,
        experts: Sequence[nn.Module] = (),
    ) -> None:
        """Records the parameters, and changes nothing before `take`. `dtypes` are their compute types."""
        self.codecs = codecs or {}  # of the quantized ones
        self.experts = experts  # the layers whose experts are split among the ranks
        self.model, self._device, self.dtypes = model, device, dtypes
        self.splits, self.shapes = splits or {}, {p: p.shape for p in model.parameters()}  # the shapes are whole
        self.came_on_meta = {parameter for parameter in model.parameters() if parameter.is_meta}
        self.from_meta = bool(self.came_on_meta)
        self.origins = {p: (HOST if p.is_meta else p.device, p.dtype) for p in model.parameters()}
        self._buffer_origins = {name: HOST if b.is_meta else b.device for name, b in model.named_buffers()}
        self._guards: dict[nn.Parameter, Tensor] = {}
        self._homes: dict[nn.Parameter, Tensor] = {}  # stages 0 to 2: each one's place in its bucket
        self._versions: dict[nn.Parameter, int] = {}
        self._touched: set[nn.Parameter] = set()
        self._hooks: list[Any] = []
        self._held_class: type = nn.Parameter
        self._quantized_class: type = nn.Parameter
        self._expert_class: type = nn.Parameter  # at stage 3
        self._absent: Collection[nn.Parameter] = ()
        self._refuser = _StateDictRefuser()
        self._outline: ModelOutline | None = None  # when it last had no newcomers
        self._frozen: list[nn.Parameter] = []  # at that time
        self._trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}

    def master_dtype(self, parameter: nn.Parameter) -> torch.dtype:
        if parameter in self._trainable:
            return torch.float32
        dtype, own = self.dtypes[parameter], self.origins[parameter][1]
        return dtype if dtype == own or own.itemsize == 1 else torch.promote_types(dtype, own)

    @property
    def ever_trained(self) -> set[nn.Parameter]:
        """The parameters that train or once did."""
        return self._trainable | {parameter for parameter in self.origins if parameter.requires_grad}

    def is_of_experts(self, parameter: nn.Parameter) -> bool:
        """Whether each rank of an expert group has another part of it."""
        return parameter in self.splits and self.splits[parameter].of_experts

    def local_shape(self, parameter: nn.Parameter) -> tuple[int, ...]:
        split = self.splits.get(parameter)
        return split.shape_of(split.part) if split else tuple(self.shapes[parameter])

    def local_codec(self, parameter: nn.Parameter) -> BlockCodec:
        codec, split = self.codecs[parameter], self.splits.get(parameter)
        return codec.window(split.dim, split.runs(split.part)) if split else codec

    def newcomers(self) -> dict[str, nn.Parameter]:
        """Returns the parameters that the script has unfrozen or added since the buckets were built."""
        with DisableTorchFunctionSubclass():
            if self._outline and self._outline.is_current() and not any(p.requires_grad for p in self._frozen):
                return {}
            others = [(name, p) for name, p in self.model.named_parameters() if p not in self._trainable]
            found = {name: p for name, p in others if p.requires_grad or p not in self.origins}
        self._outline, self._frozen = None if found else ModelOutline(self.model), [p for _, p in others]
        return found

    @contextmanager
    def admitting(self, dtypes: Mapping[nn.Parameter, torch.dtype]) -> Iterator[None]:
        """Admits the newcomers while the buckets are rebuilt. What has ever trained keeps its optimizer state."""
        newcomers = self.newcomers().values()
        self._unguard()
        for parameter in self.origins:
            _make_plain(parameter)
        self._guards, self._homes = {}, {}
        for parameter in (parameter for parameter in newcomers if parameter not in self.origins):
            self.shapes[parameter], self.origins[parameter] = parameter.shape, (parameter.device, parameter.dtype)
        self.dtypes = {**dtypes, **self.dtypes}
        self._buffer_origins = {name: b.device for name, b in self.model.named_buffers()} | self._buffer_origins
        self._trainable |= {parameter for parameter in newcomers if parameter.requires_grad}
        resting = [parameter for parameter in self._trainable if not parameter.requires_grad]
        for parameter in resting:
            parameter.requires_grad_(True)
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(False)

    def take(self, buckets: Sequence[Bucket], absent: Collection[nn.Parameter]) -> None:
        """Points the parameters at their buckets, which frees the originals. An idle rank has none."""
        self._absent = absent
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self._device)
        for bucket in (b for b in buckets if b.stage < 3 and b.parameters[0] not in self.codecs):
            self._homes |= {p: bucket.layout.whole(bucket.full, i) for i, p in enumerate(bucket.parameters)}
        for parameter, dtype in self.dtypes.items():
            shape, parameter.grad = self.local_shape(parameter), None
            if parameter in self._homes:
                _point(parameter, self._homes[parameter])
            elif buckets or parameter in absent:
                exchange(parameter, original := EmptyParameter.like(parameter, dtype, self._device, shape))
                original.data = storageless_like(
                    original, original.dtype, original.device
                )  # an earlier graph may hold it
            elif parameter.is_meta or parameter in self.codecs:
                _point(parameter, storageless_like(torch.empty(shape, device="meta"), dtype, self._device))
            else:
                _point(parameter, parameter.data.to(self._device, dtype))
            if parameter in self._trainable:
                self._guards[parameter] = storageless_like(parameter, dtype, self._device).as_subclass(GradientGuard)

    def guard(self, gatherer: Gatherer | None, widener: Widener | None, master_copy: Callable[..., Tensor]) -> None:
        methods: dict[str, Any] = {"master_copy": master_copy}
        if widener:
            reading: dict[str, Any] = {"read": widener.read, "check_unchanged": widener.after_read}
            reading |= {"linear": widener.linear, "add_product": widener.add_product}
            self._quantized_class = type("Parameter", (QuantizedParameter,), methods | reading)
        if gatherer is None:
            self._held_class = type("Parameter", (WholeParameter,), methods | {"on_touch": self._touched.add})
        else:
            methods |= {"read": gatherer.read, "check_unchanged": gatherer.after_read}
            self._held_class = type("Parameter", (ShardedParameter,), methods)
            self._expert_class = type("Parameter", (ShardedParameter,), methods | {"read": _refuse_expert_read})
        served = {parameter for module in self.experts for parameter in module.parameters() if gatherer}
        if gatherer or self._absent or self.splits or self.codecs:
            owners = [module for module in self.model.modules() if next(module.parameters(False), None) is not None]
            self._hooks = [module.register_state_dict_pre_hook(self._refuser) for module in owners]
        for parameter in self.origins:
            held = self._quantized_class if widener and parameter in self.codecs else self._held_class
            held = self._expert_class if parameter in served else held
            parameter.__class__ = RemoteParameter if parameter in self._absent else held
        self.inspect(holds_gradients=False)
        self.mark_changed()

    @contextmanager
    def lending(self, parameter: nn.Parameter, value: Tensor) -> Iterator[None]:
        """Gives a parameter of another pipeline stage its owner's value for a while."""
        exchange(parameter, other := nn.Parameter(value.detach(), parameter.requires_grad))
        try:
            yield
        finally:
            exchange(parameter, other)

    def inspect(self, *, holds_gradients: bool) -> None:
        """Refuses what the script has done to the parameters and the engine cannot follow."""
        for name in self.newcomers():
            raise UsageError(
                f"parameter {name} was unfrozen, added or replaced in the middle of a step, so it would miss its "
                "gradient; change the model between steps"
            )
        with DisableTorchFunctionSubclass():
            for parameter, guard in self._guards.items():
                if parameter.grad is not guard:
                    if holds_gradients or parameter.grad is not None:
                        raise UsageError(
                            "`.grad` was reset or assigned, as by optimizer.zero_grad(), but the engine holds the "
                            "gradients; call engine.zero_grad() to discard them"
                        )
                    parameter.grad = guard

    def displaced(self, among: Iterable[nn.Parameter] | None = None) -> list[nn.Parameter]:
        """Returns the parameters that point at other memory: by `.data =`, as for an EMA, or by cuDNN's RNNs."""
        homes = self._homes if among is None else {p: self._homes[p] for p in among if p in self._homes}
        return [p for p, home in homes.items() if p.data_ptr() != home.data_ptr() or p.stride() != home.stride()]

    @torch.no_grad()
    def reclaim(self) -> None:
        """Copies displaced values back into their buckets, before a write. Until then, a swap can still be undone."""
        for parameter in self.displaced():
            parameter.data = self._homes[parameter].copy_(parameter.clone())

    @property
    def resident(self) -> Collection[nn.Parameter]:
        """The parameters that a script can write in place: all of this rank's, below stage 3."""
        return self._homes.keys()

    def edited(self) -> list[nn.Parameter]:
        """Returns the parameters that the script may have written. A frozen one shows only a use of `.data`."""
        versions = self._versions
        return [p for p in self._homes if p in self._touched or (p in versions and p._version != versions[p])]

    def adopt_edits(self, buckets: Sequence[Bucket]) -> None:
        """Copies the script's edits to the master weights, or the update would undo them. For stages 0 to 2."""
        for bucket in buckets:
            if bucket.stage < 3 and bucket.master is not bucket.values:
                for index, shard in enumerate(bucket.shards):
                    if shard.parameter in self._touched or shard.parameter._version != self._versions[shard.parameter]:
                        bucket.adopt(index)

    def mark_changed(self) -> None:
        """Bumps the parameters' versions after a write, so that a graph built on the old weights fails."""
        self._touched.clear()
        with DisableTorchFunctionSubclass():
            torch.autograd.graph.increment_version(list(self._guards))
            self._versions = {parameter: parameter._version for parameter in self._guards}

    def state_entries(self) -> dict[str, Any]:
        """Returns the model's state dict, with the parameter objects themselves."""
        self._require_same_parameters()
        with self.allowing_state_dicts():
            return self.model.state_dict(keep_vars=True)

    @contextmanager
    def allowing_state_dicts(self) -> Iterator[None]:
        was_on, self._refuser.is_on = self._refuser.is_on, False
        try:
            yield
        finally:
            self._refuser.is_on = was_on

    def give_back(self, values: Mapping[nn.Parameter, Tensor] | None) -> None:
        """Makes the parameters plain again. Sharded and quantized ones that lack `values` stay empty."""
        self._unguard()
        lost = {*self._absent, *self.splits, *self.codecs}
        for parameter in lost:
            parameter.__class__ = _Lost
        if issubclass(self._held_class, ShardedParameter) and values is None:
            return
        for parameter, (device, dtype) in self.origins.items():
            if parameter in lost and parameter not in (values or {}):
                continue
            _make_plain(parameter)
            if values is not None or parameter.is_contiguous():  # an idle rank's may be hollow
                parameter.data = (parameter.data if values is None else values[parameter]).to(device, dtype)
        for name, buffer in self.model.named_buffers():
            buffer.data = buffer.data.to(self._buffer_origins.get(name, buffer.device))

    def give_up(self) -> None:
        """Leaves the parameters without values, which takes no copy of them."""
        self._unguard()
        for parameter in self.origins:
            parameter.__class__ = _Lost

    def _require_same_parameters(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter not in self.origins:
                raise UsageError(
                    f"parameter {name} was added or replaced after the engine was built, so it would never train; "
                    "change the model first, or close the engine and build a new one"
                )

    def _unguard(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for parameter in self._guards:
            parameter.grad = None
        # A class is freed only by the collector, and its methods hold the buckets.
        for held in (self._held_class, self._quantized_class, self._expert_class):
            for method in vars(held).keys() & {"master_copy", "linear", "add_product"}:
                delattr(held, method)
            if issubclass(held, ShardedParameter):
                held.read = _refuse_read
                held.check_unchanged = lambda: None


class _StateDictRefuser:
    def __init__(self, *, is_on: bool = True) -> None:
        self.is_on = is_on

    def __call__(self, *_: Any) -> None:
        if self.is_on:
            raise UsageError(
                "under ZeRO-3, a pipeline, tensor or expert parallelism or quantization no rank holds the whole "
                "weights, so state_dict() and save_pretrained() cannot work; call engine.full_state_dict() or "
                "engine.export() on every rank"
            )

    def __deepcopy__(self, _: Any) -> "_StateDictRefuser":
        """A copy of the model is whole."""
        return _StateDictRefuser(is_on=False)


def _point(parameter: nn.Parameter, values: Tensor) -> None:
    if parameter.is_meta:
        # `.data =` cannot leave meta. `values.data` has a version of its own, and `values` has the whole bucket's.
        exchange(parameter, nn.Parameter(values.data, parameter.requires_grad))
    else:
        parameter.data = values


def _make_plain(parameter: nn.Parameter) -> None:
    """Turns a parameter back into an `nn.Parameter`, with a tensor that can be pointed at values."""
    if has_python_dispatch(parameter):
        exchange(
            parameter,
            nn.Parameter(storageless_like(parameter, parameter.dtype, parameter.device), parameter.requires_grad),
        )
    else:
        parameter.__class__ = nn.Parameter


def _refuse_read(parameter: nn.Parameter) -> NoReturn:
    raise UsageError(
        "this model has no weights: its engine has closed, and does not gather them from the ranks after an error or "
        "for a model that came on the meta device; use engine.export() or engine.full_state_dict() before closing"
    )


def _refuse_expert_read(parameter: nn.Parameter) -> NoReturn:
    raise UsageError(
        f"under ZeRO-3 with expert.size, the experts' parameter of shape {tuple(parameter.shape)} has values only "
        "inside its layer; use engine.full_state_dict()"
    )


class _Lost(RemoteParameter):
    """Another rank's parameter, after the engine has closed without gathering it."""

    read = staticmethod(_refuse_read)
