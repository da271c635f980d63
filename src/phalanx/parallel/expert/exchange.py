"""Sends tokens to the ranks that hold their experts, and brings the results back, forward and in backward.

The ranks of an expert group need not want the same thing at the same time. One may have no samples, another may be
recomputing, and a third may have switched its adapters off. So they *meet*: each says on the CPU what it asks for, if
anything, and then all carry out each distinct request together.

A token goes once to each rank that has any of its experts. That rank keeps the graph of its work in a *record*, until
its backward pass, or until every rank that asked has released it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from phalanx.distributed import Work
from phalanx.distributed.layout import even_run
from phalanx.distributed.mesh import Mesh
from phalanx.parallel.expert.grouped import Leaves, Pairs, run_experts
from phalanx.parallel.expert.matmul import Groups
from phalanx.parallel.expert.plan import ExpertLayer, ExpertPlan
from phalanx.parallel.expert.selection import Selection
from phalanx.parallel.zero.served import ServedUnits
from phalanx.record import recorder


class Progress(IntEnum):
    """How far a rank is. After a meeting those that are least far go on, and the others stay to serve them."""

    WORKING = 0
    END_OF_OP = 1  # of the collective schedule, or of a pipeline's instruction
    END_OF_RUN = 2  # of a pipeline


class ForwardRequest(NamedTuple):
    layer: int
    top_k: int
    adapters: Sequence[str]
    drops: bool  # whether the adapters apply their dropout
    trained: Sequence[bool] | None  # for each parameter of the layer; None if no backward will follow


class BackwardRequest(NamedTuple):
    record: int
    for_weights: bool  # false under `autograd.grad`


class Tokens(NamedTuple):
    hidden: Tensor  # [tokens, width]
    experts: Tensor  # [tokens, top_k]; a number that is no expert's selects none
    scores: Tensor  # [tokens, top_k]


@dataclass(frozen=True)
class _Trip:
    """Which tokens went where. The numbers are rows, for each rank."""

    layer: int
    selection: Selection
    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class _Record:
    trip: _Trip
    inputs: tuple[Tensor, Tensor]  # the received tokens and scores
    leaves: dict[nn.Parameter, Tensor]
    output: GradientEdge
    holders: set[int]


class Exchange:
    def __init__(self, plan: ExpertPlan, mesh: Mesh) -> None:
        self._plan, self._mesh, self._group = plan, mesh, mesh.expert
        self._records: dict[int, _Record] = {}
        self._numbers = count()
        self._released: list[int] = []  # which the other ranks have not yet heard of
        places = cache(partial(_places, mesh=mesh))
        self._places = [places(plan.count(layer)) for layer in plan.layers]

    def holds(self, record: int) -> bool:
        """Whether this rank may still ask for a record's backward."""
        is_kept = record in self._records and self._group.rank in self._records[record].holders
        return is_kept and record not in self._released

    def release(self, record: int) -> None:
        self._released.append(record)

    def close(self) -> None:
        self._records.clear()

    def meet(
        self,
        weights: ServedUnits,
        progress: Progress,
        request: ForwardRequest | BackwardRequest | None = None,
        payload: Any = None,
        seed: int = 0,
    ) -> Any:
        """Carries out this rank's request, and those of the others until none is less far. Collective.

        A forward takes `Tokens`, and returns the output and its record's number. A backward takes the output's
        gradient, and returns those of the hidden states and the scores.
        """
        own, result = request and json.dumps([isinstance(request, ForwardRequest), *request]), None
        while True:
            released, self._released = self._released, []
            headers = self._mesh.expert_host.exchange([own, seed, progress, released], what="requests for experts")
            requests, seeds, progresses, releases = zip(*headers, strict=True)
            self._drop(releases)
            for text in filter(None, dict.fromkeys(requests)):
                is_forward, *fields = json.loads(text)
                ours = payload if text == own else None
                if is_forward:
                    askers = {rank for rank, theirs in enumerate(requests) if theirs == text}
                    answer: Any = self._forward(weights, ForwardRequest(*fields), ours, askers, seeds)
                else:
                    is_alone = json.dumps([False, fields[0], not fields[1]]) not in requests
                    answer = self._backward(weights, BackwardRequest(*fields), ours, frees=fields[1] and is_alone)
                result = answer if text == own else result
                recorder.progress()
            if progress == min(progresses):
                return result
            own = None

    def _drop(self, releases: Sequence[Sequence[int]]) -> None:
        for rank, records in enumerate(releases):
            for number in (number for number in records if number in self._records):
                self._records[number].holders.discard(rank)
                if not self._records[number].holders:
                    del self._records[number]

    def _forward(
        self,
        weights: ServedUnits,
        request: ForwardRequest,
        tokens: Tokens | None,
        askers: set[int],
        seeds: Sequence[int],
    ) -> tuple[Tensor, int]:
        layer, number = self._plan.layers[request.layer], next(self._numbers)
        trip, hidden, scores, pairs = self._dispatch(request, tokens or _no_tokens(layer, request.top_k), seeds)
        trained = {
            parameter for parameter, trains in zip(layer.parameters, request.trained or (), strict=False) if trains
        }
        leaves, keeps = Leaves(weights.read, trained), request.trained is not None
        # The hooks of a checkpoint or of ZeRO must not see this graph, which holds other ranks' work.
        with torch.set_grad_enabled(keeps), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            inputs = hidden.requires_grad_(keeps), scores.requires_grad_(keeps)
            output = run_experts(layer, leaves, *inputs, pairs, request.adapters)
        if keeps:
            self._records[number] = _Record(trip, inputs, leaves.by_parameter, get_gradient_edge(output), askers)
        returned, work = self._send(trip, output.detach(), "outputs", back=True)
        work.wait()
        return trip.selection.collapse(returned), number

    def _dispatch(
        self, request: ForwardRequest, tokens: Tokens, seeds: Sequence[int]
    ) -> tuple[_Trip, Tensor, Tensor, Pairs]:
        """Sends the tokens out, and returns the hidden states, scores and pairs that this rank has received."""
        layer, size = self._plan.layers[request.layer], self._group.size
        total, own = self._plan.count(layer), layer.first.shape[0]
        most = -(-total // self._plan.parts)
        places = self._places[request.layer][tokens.experts.clamp(-1, total)]
        ranks = places // most
        targets = ranks.new_full((len(ranks), size + 1), size).scatter_(1, ranks, ranks)[:, :size]

        # For each rank: the pairs of each of its experts, and then its tokens.
        per_place = places.new_zeros(size * most + 1).scatter_add_(
            0, places.flatten(), torch.ones_like(places).flatten()
        )
        ours = torch.cat([per_place[:-1].view(size, most), (targets < size).sum(0)[:, None]], 1)
        theirs = torch.empty_like(ours)
        self._group.all_to_all(theirs, ours, [1] * size, [1] * size, what=f"token counts of {layer.name}").wait()
        with recorder.waiting():
            outgoing, incoming = torch.stack([ours, theirs]).tolist()  # the layer's one wait for the device
        sent, received = [row[-1] for row in outgoing], [row[-1] for row in incoming]
        trip = _Trip(request.layer, Selection(targets, size, sum(sent)), sent, received)

        routing = torch.cat([places.float(), tokens.scores.float()], 1)
        routing, routing_work = self._send(trip, trip.selection.expand(routing), "routing")
        hidden, work = self._send(trip, trip.selection.expand(tokens.hidden.to(layer.first.dtype)), "tokens")
        routing_work.wait()
        experts = routing[:, : request.top_k].long() - self._group.rank * most
        experts = torch.where(experts < 0, own, experts)
        sizes = [sum(row[expert] for row in incoming) for expert in range(own)]
        selection = Selection(experts, own, sum(sizes))
        groups = Groups(sizes, theirs[:, :own].sum(0).cumsum(0, dtype=torch.int32))
        senders = [(hash((seed, self._mesh.rank)), sum(row[:-1])) for seed, row in zip(seeds, incoming, strict=True)]
        pairs = Pairs(selection, experts.flatten()[selection.entries], groups, senders if request.drops else ())
        work.wait()
        return trip, hidden, routing[:, request.top_k :].contiguous(), pairs

    def _backward(
        self, weights: ServedUnits, request: BackwardRequest, grad: Tensor | None, *, frees: bool
    ) -> list[Tensor]:
        """If it `frees` the record, a later backward pass runs the experts again."""
        record = self._records.pop(request.record) if frees else self._records[request.record]
        trip, layer = record.trip, self._plan.layers[record.trip.layer]
        if grad is None:  # this rank's tokens, if it had any, are not in this backward pass
            rows = record.inputs[0].new_zeros(sum(trip.sent), layer.widths[1])
        else:
            rows = trip.selection.expand(grad.to(layer.first.dtype))
        rows, work = self._send(trip, rows, "output gradients")
        work.wait()
        leaves = record.leaves if request.for_weights else {}
        wanted = [*record.inputs, *leaves.values()]
        grads = torch.autograd.grad([record.output], wanted, [rows], retain_graph=not frees, allow_unused=True)
        returning = [self._send(trip, each.contiguous(), "input gradients", back=True) for each in grads[:2]]
        for parameter, gradient in zip(leaves, grads[2:], strict=True):
            if gradient is None:
                continue
            if parameter not in self._plan.splits:  # each rank of a tensor group has applied it to other pairs
                gradient = gradient.contiguous()
                self._mesh.tensor.all_reduce(gradient, what=f"sum of a gradient of {layer.name}").wait()
            weights.add_gradient(parameter, gradient)
        for _, work in returning:
            work.wait()
        return [] if grad is None else [trip.selection.collapse(returned) for returned, _ in returning]

    def _send(self, trip: _Trip, rows: Tensor, what: str, *, back: bool = False) -> tuple[Tensor, Work]:
        sent, received = (trip.received, trip.sent) if back else (trip.sent, trip.received)
        arriving = rows.new_empty(sum(received), rows.shape[1])
        name = self._plan.layers[trip.layer].name
        return arriving, self._group.all_to_all(arriving, rows, received, sent, what=f"{what} of {name}")


def _places(total: int, *, mesh: Mesh) -> Tensor:
    """Returns each expert's place: its rank times the most experts of a rank, plus its number on that rank.

    An expert of another tensor rank gets the place after all of them, and so does the extra entry for no expert.
    """
    parts = mesh.expert_size * mesh.tensor_size
    most = -(-total // parts)
    places = [mesh.expert_size * most] * (total + 1)
    for rank in range(mesh.expert_size):
        start, length = even_run(total, parts, rank * mesh.tensor_size + mesh.tensor.rank)
        places[start : start + length] = range(rank * most, rank * most + length)
    return torch.tensor(places, device=mesh.device)


def _no_tokens(layer: ExpertLayer, top_k: int) -> Tokens:
    hidden = torch.empty(0, layer.widths[0], dtype=layer.first.dtype, device=layer.first.device)
    return Tokens(hidden, hidden.new_empty(0, top_k, dtype=torch.int64), hidden.new_empty(0, top_k))
