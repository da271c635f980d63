"""Wraps a model's layers of experts, so that a call sends its tokens to the ranks that hold them.

Without a pipeline, each layer's meetings are an op of ZeRO's collective schedule, which every rank issues whether it
has tokens or not. A pipeline's ranks call `serve` after each instruction instead.

To autograd a call is one node, which saves its inputs and a *ticket* for its record. When the ticket is freed, the
record is released. A backward pass whose record is gone, or was never kept, runs the experts again first.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.expert.exchange import BackwardRequest, Exchange, ForwardRequest, Progress, Tokens
from phalanx.parallel.expert.plan import ExpertLayer, ExpertPlan
from phalanx.parallel.tensor.collectives import copy_to_tp, labelled, reduce_from_tp
from phalanx.parallel.zero import CollectiveScheduler, ShardedModel
from phalanx.parallel.zero.schedule import EXPERTS
from phalanx.runtime.attributes import overriding
from phalanx.runtime.torch_private import DisableTorchFunction, disable_dispatch_modes, is_in_backward

_NO_RECORD = -1


@dataclass(frozen=True)
class _Call:
    model: "ExpertParallelModel"
    request: ForwardRequest
    seed: int
    tile: int


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, experts: Tensor, scores: Tensor, _anchor: Tensor, call: _Call) -> Tensor:
        tokens = Tokens(hidden.detach(), experts.detach(), scores.detach())
        output, ticket = call.model.in_turn(call.request.layer, partial(call.model.forward, call, tokens))
        ctx.call, ctx.version = call, call.model.weights_version(call)
        ctx.save_for_backward(hidden, experts, scores, ticket)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("expert.size: the experts have no second derivative, which create_graph=True asks for")
        call, (*tokens, ticket) = ctx.call, ctx.saved_tensors
        if ctx.version != call.model.weights_version(call):
            raise UsageError("this loss was computed before the weights last changed; run the forward pass again")
        work = partial(call.model.backward, call, Tokens(*(each.detach() for each in tokens)), ticket, grads[0])
        hidden_grad, scores_grad = call.model.in_turn(call.request.layer, work)
        return hidden_grad, None, scores_grad, None, None


class ExpertParallelModel:
    def __init__(self, plan: ExpertPlan, mesh: Mesh, collectives: CollectiveScheduler) -> None:
        self.plan, self._mesh, self._collectives = plan, mesh, collectives
        self._active = bool(plan.layers) and not mesh.idle
        self.splits = {p: replace(s, part=mesh.expert_parts.rank) for p, s in plan.splits.items() if self._active}
        self._tile: int | None = None
        self._exchange = Exchange(plan, mesh)
        self._work: dict[int, Callable[[], None]] = {}  # this rank's, for the op that it is about to reach

    def use(self, zero: ShardedModel, undo: ExitStack) -> None:
        """Reads the experts' weights from these buckets, until `undo` closes."""
        self._zero = zero
        undo.callback(delattr, self, "_zero")
        undo.callback(self._exchange.close)
        self._collectives.issuers[EXPERTS] = self._issue

    def attach(self, undo: ExitStack, *, tile: int | None = None) -> None:
        """`tile` is the most tokens that a rank sends at once. Backward recomputes the tiles of a longer call."""
        self._tile = tile
        for index, layer in enumerate(self.plan.layers if self._active else ()):
            wrap_method(layer.module, "forward", partial(self._call, index), undo, Order.TENSOR_PARALLEL)

    def suspended(self) -> AbstractContextManager[None]:
        """Runs the experts' own code, for a caller that gives them their whole weights."""
        return overriding(self, "_active", False)

    def serve(self, progress: Progress) -> None:
        """In a pipeline: serves the expert group until none of its ranks is less far than this one. Collective."""
        if self._active:
            with self._hidden():
                self._meet(progress)

    def in_turn(self, layer: int, work: Callable[[Progress], Any]) -> Any:
        """Runs `work` where the other ranks meet this one. It is told the progress to report in its last meeting."""
        if self._mesh.pipeline_size > 1:
            with self._hidden():
                return work(Progress.WORKING)
        results: list[Any] = []
        self._work[layer] = lambda: results.append(work(Progress.END_OF_OP))
        try:
            self._collectives.note((EXPERTS, layer))
            self._collectives.reach((EXPERTS, layer))
        finally:
            self._work.clear()
        return results[0]

    def weights_version(self, call: _Call) -> int:
        with DisableTorchFunction():
            return sum(parameter._version for parameter in self.plan.layers[call.request.layer].parameters)

    def forward(self, call: _Call, tokens: Tokens, last: Progress) -> tuple[Tensor, Tensor]:
        """Returns the output and a ticket. What would be offloaded or tiled is recomputed, and has no record."""
        tiles = list(_tiles(tokens, call.tile, last))
        keeps = len(tiles) == 1 and (self._zero.offloader is None or is_in_backward())
        request = call.request if keeps else call.request._replace(trained=None)
        answers = [self._meet(progress, request, tile, call.seed + at) for at, tile, progress in tiles]
        record = _NO_RECORD if request.trained is None else answers[0][1]
        ticket = torch.tensor(record, device="cpu")
        if record != _NO_RECORD:
            weakref.finalize(ticket.untyped_storage(), self._exchange.release, record)
        return _joined([output for output, _ in answers]).to(tokens.hidden.dtype), ticket

    def backward(self, call: _Call, tokens: Tokens, ticket: Tensor, grad: Tensor, last: Progress) -> list[Tensor]:
        for_weights = self._zero.served.takes_gradients
        if self._exchange.holds(int(ticket)):
            return self._meet(last, BackwardRequest(int(ticket), for_weights), grad)
        grads = []
        for at, tile, progress in _tiles(tokens, call.tile, last):
            _, record = self._meet(Progress.WORKING, call.request, tile, call.seed + at)
            grads.append(self._meet(progress, BackwardRequest(record, for_weights), grad[at : at + call.tile]))
            self._exchange.release(record)
        return [_joined(list(parts)) for parts in zip(*grads, strict=True)]

    def _call(self, index: int, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if not self._active:
            return forward(*args, **kwargs)
        layer, group = self.plan.layers[index], self._mesh.tensor
        if kwargs:
            args = signature(type(layer.experts).forward).bind(None, *args, **kwargs).args[1:]
        hidden, experts, scores = args if layer.is_routed else _routed(args[0], self.plan.count(layer))
        adapters, drops = _active_adapters(layer)
        with DisableTorchFunction():
            trained = [parameter.requires_grad for parameter in layer.parameters]
            has_backward = torch.is_grad_enabled() and (hidden.requires_grad or scores.requires_grad or any(trained))
            request = ForwardRequest(index, experts.shape[-1], adapters, drops, trained if has_backward else None)
            seed = int(torch.randint(1 << 62, (), device="cpu")) if drops else 0
            anchor = torch.empty(0, device=hidden.device, requires_grad=has_backward)  # in place of the weights
        with labelled(layer.name):
            if group.size > 1:
                hidden, scores = copy_to_tp(hidden, group), copy_to_tp(scores, group)
            call = _Call(self, request, seed, self._tile or max(len(hidden), 1))
            output = _RoutedExperts.apply(hidden, experts, scores, anchor, call)
            return reduce_from_tp(output, group) if group.size > 1 else output

    def _issue(self, layer: int) -> None:
        with self._hidden(), self._zero.served.during_op(layer):
            self._work.pop(layer, partial(self._meet, Progress.END_OF_OP))()

    def _meet(self, progress: Progress, *request: Any) -> Any:
        return self._exchange.meet(self._zero.served, progress, *request)

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        """Keeps the caller's modes from work that is partly other ranks', and hands over its gradients afterwards."""
        with (
            DisableTorchFunction(),
            disable_dispatch_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._mesh.device.type, enabled=False),
        ):
            yield
            self._zero.served.flush()


def _routed(hidden: Tensor, count: int) -> Tokens:
    """Routes Llama 4's rows, which are all tokens for each expert in turn. Those of other experts' tokens are zero."""
    experts = torch.arange(len(hidden), device=hidden.device) // (len(hidden) // count or 1)
    experts = torch.where((hidden != 0).any(1), experts, -1)[:, None]
    return Tokens(hidden, experts, torch.ones_like(experts, dtype=hidden.dtype))


def _active_adapters(layer: ExpertLayer) -> tuple[list[str], bool]:
    """Returns the names of the adapters that a call applies, and whether any of them drops inputs."""
    wrappers = [wrapper for wrapper in layer.adapters.values() if not (wrapper.disable_adapters or wrapper.merged)]
    if any(wrapper.disable_adapters and wrapper.merged for wrapper in layer.adapters.values()):
        raise UsageError(f"expert.size: the adapters of {layer.name} are merged; unmerge them before you disable them")
    active = [(wrapper, name) for wrapper in wrappers for name in wrapper.active_adapters if name in wrapper.r]
    dropouts = (wrapper.lora_dropout[name] for wrapper, name in active)
    return list(dict.fromkeys(name for _, name in active)), any(d.training and getattr(d, "p", 0) for d in dropouts)


def _tiles(tokens: Tokens, size: int, last: Progress) -> Iterator[tuple[int, Tokens, Progress]]:
    """Yields each tile's start, its tokens, and the progress to report with it."""
    for at in range(0, max(len(tokens.hidden), 1), size):
        tile = Tokens(*(each[at : at + size] for each in tokens))
        yield at, tile, Progress.WORKING if at + size < len(tokens.hidden) else last


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
