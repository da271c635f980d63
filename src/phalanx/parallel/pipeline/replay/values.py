"""Tracks the tensors that one stage's run shares with the others, each under a name that all stages agree on.

A value is computed here, arrives from the stage that last wrote it, or is a placeholder whose every use raises. So a
stage never computes with anything but the tensor that one process would have. A name has the form `call#count@stage`,
and the inputs count as stage -1.
"""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ElsewhereError, UsageError
from phalanx.parallel.pipeline.replay.matching import ReplayEntry
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    disabled_torch_function,
    make_wrapper_subclass,
    preserve_version_counter,
    tree_leaves,
)

Route = tuple[str, int, str]  # a value's name, the stage that last wrote it, and its type and shape


class PlaceholderError(ElsewhereError):
    """A stage used a value that was not sent to it."""

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self.route = route

    def __str__(self) -> str:
        return (
            f"the value {display_name(self.route[0])} was computed by another pipeline stage, and is not on this rank"
        )


@dataclass
class ReplayLog:
    """Holds what one stage tells all later ones about a micro-batch."""

    entries: list[ReplayEntry] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # earlier stages' values and inputs that it changed in place
    roots: dict[str, str] = field(default_factory=dict)  # for a value, another that shares its memory
    rng_digest: int | None = None  # of Python's and NumPy's global generators at its end, if the model uses them


@dataclass
class StageMessage:
    """Holds what one stage sends to one other."""

    values: dict[str, Tensor]
    needing_gradients: set[str]
    logs: Sequence[ReplayLog] = ()  # only for the next stage


class PlaceholderTensor(Tensor):
    """Has the shape and dtype of a value that another stage computed, and raises at any use."""

    route: Route
    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        placeholder = next(a for a in tree_leaves((args, kwargs)) if isinstance(a, cls))
        raise PlaceholderError(placeholder.route)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{display_name(self.route[0])} of shape {tuple(self.shape)}, on another pipeline stage>"


class _Receive(torch.autograd.Function):
    """Gives a received tensor a `grad_fn` that collects its gradient. Unlike a leaf, it can be changed in place."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor, gradients: dict[str, Tensor], name: str) -> Tensor:
        ctx.mark_dirty(value)
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.label = gradients, name
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        if grads[0] is not None:
            ctx.gradients[ctx.label] = grads[0].to_dense()
        return None, None, None, None


class StageValues:
    """Names the tensors that a stage logs, and finds those that earlier stages' logs name."""

    def __init__(
        self, stage: int, logs: Sequence[ReplayLog], messages: Mapping[int, StageMessage], device: torch.device
    ) -> None:
        """`messages` are by the stage that sent them."""
        self._stage, self._pages, self._device = stage, logs, device
        self._writers = {name: number for number, log in enumerate(logs) for name in log.written}
        self._roots = {name: root for log in logs for name, root in log.roots.items()}
        self.received: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}  # of the received, after backward
        self._grad_fns: dict[str, Any] = {}
        for source, message in messages.items():
            for name, value in message.values.items():
                if self.writer(name) == source:
                    self.received[name] = value
                    if name in message.needing_gradients:
                        self._attach(name)
        self._foreign = dict(self.received)  # with inputs and placeholders
        self._names = {id(tensor): (weakref.ref(tensor), name) for name, tensor in self.received.items()}
        self._versions: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def writer(self, name: str) -> int:
        return self._writers.get(name, int(name.rpartition("@")[2]))

    def route(self, name: str, value: Tensor) -> Route:
        return name, self.writer(name), f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"

    def is_foreign(self, value: Any) -> bool:
        return any(value is tensor for tensor in self._foreign.values())

    def name_of(self, tensor: Tensor) -> str:
        """Returns a tensor's name in the logs, or "" if it has none."""
        known = self._names.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else ""

    def number_inputs(self, inputs: Any) -> None:
        """Numbers the inputs in the order of their keys, since ranks may have filled a dict in different orders."""
        if isinstance(inputs, Tensor):
            self.take_input(inputs)
        elif isinstance(inputs, Mapping):
            self.number_inputs([inputs[key] for key in sorted(inputs, key=str)])
        elif isinstance(inputs, list | tuple):
            for item in inputs:
                self.number_inputs(item)

    def take_input(self, leaf: Any) -> Any:
        """Returns this rank's own copy of an input, unless an earlier stage has changed it in place."""
        if not isinstance(leaf, Tensor):
            return leaf
        number = self._counts.setdefault(f"input {id(leaf)}", len(self._counts))
        name = f"input#{number}@-1"
        if name in self._writers:
            return self.build((name, leaf.shape, leaf.dtype, leaf.is_cpu, leaf.requires_grad))
        self._names[id(leaf)] = weakref.ref(leaf), name
        return self._foreign.setdefault(name, leaf)

    def build(self, description: Any) -> Tensor:
        """Returns the tensor that a log describes: the received one, or else a placeholder."""
        name, shape, dtype, on_cpu, needs_gradient = description
        if name not in self._foreign:
            options = {"dtype": dtype, "device": "cpu" if on_cpu else self._device, "requires_grad": needs_gradient}
            placeholder = make_wrapper_subclass(PlaceholderTensor, shape, **options)
            with DisableTorchFunction():
                placeholder.route, self._foreign[name] = self.route(name, placeholder), placeholder
            self._names[id(placeholder)] = weakref.ref(placeholder), name
        return self._foreign[name]

    def describe(self, label: str, tensor: Tensor) -> Any:
        known = self._names.get(id(tensor))
        if known is None or known[0]() is not tensor:
            if tensor.layout != torch.strided:
                label += " (sparse, so it cannot cross a split point)"
            self._counts[label] += 1
            known = self._names[id(tensor)] = weakref.ref(tensor), f"{label}#{self._counts[label]}@{self._stage}"
        return known[1], tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad

    def begin(self) -> None:
        """Ends the replay, and notes the versions of the values from which this stage's own work begins."""
        for name, grad_fn in self._grad_fns.items():
            if self.received[name].grad_fn is not grad_fn:  # a custom autograd function took it for its own output
                if not torch.is_grad_enabled():
                    raise UsageError(
                        f"stage {self._stage} begins inside a custom autograd function or a reentrant checkpoint; "
                        "pass use_reentrant=False, or set activation_checkpointing in the engine's config instead"
                    )
                with preserve_version_counter(self.received[name]):  # its values stay
                    self.received[name].detach_()
                    self._attach(name)
        for name, tensor in self._foreign.items():
            if not tensor.is_inference():
                self._versions[name] = tensor._version

    def finish(self, log: ReplayLog) -> dict[str, Tensor]:
        """Completes the log, and returns what this stage made or changed and the model still holds."""
        log.written = [name for name, version in self._versions.items() if self._foreign[name]._version != version]
        live = {name: tensor for reference, name in self._names.values() if (tensor := reference()) is not None}
        first_names: dict[int, str] = {}
        for name, tensor in live.items():
            if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
                first = first_names.setdefault(tensor.untyped_storage().data_ptr(), name)
                if first != name:
                    log.roots[name] = self._roots.get(first, first)
        return {name: tensor for name, tensor in live.items() if name in log.written or name not in self._foreign}

    def require_no_stale_alias(self, log: ReplayLog) -> None:
        """Refuses an in-place change of a value that has a view, since the two arrive as separate copies."""
        for number, written in enumerate(each.written for each in (*self._pages, log)):
            for name, other in product(written, self.received):
                is_alias = other != name and self._roots.get(name, name) == self._roots.get(other, other)
                if is_alias and self.writer(other) < number:
                    raise UsageError(
                        f"stage {number} changes {display_name(name)} in place, and {display_name(other)} shares its "
                        "memory across a split point; clone one of them, or split elsewhere"
                    )

    def _attach(self, name: str) -> None:
        anchor = torch.empty(0, requires_grad=True)
        self._grad_fns[name] = _Receive.apply(self.received[name], anchor, self.gradients, name).grad_fn


def display_name(name: str) -> str:
    return name.rpartition("@")[0].removesuffix("#1")
