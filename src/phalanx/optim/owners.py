"""Brings each of a stage's tensors whole to one rank, its *owner*, and takes the owner's result back to the shards.

Along each axis of the mesh, a tensor is either cut or copied. The pieces of a cut axis are joined by an all-to-all, in
which every rank receives other tensors. Along a copied axis, only one copy is sent, and the result is broadcast.

Invariant: all ranks of a stage make the same routes and rounds, since these depend only on whole shapes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Protocol

import torch
from torch import Tensor

from phalanx.distributed import Group
from phalanx.distributed.layout import Holders, Placement, Shard
from phalanx.distributed.mesh import Mesh
from phalanx.errors import some

ROUND_ELEMENTS = 1 << 24  # that a rank holds whole at a time, unless one tensor is larger


class ShardedWeights(Protocol):
    @property
    def mesh(self) -> Mesh: ...
    @property
    def shards(self) -> Sequence[Shard]: ...
    @property
    def holders(self) -> Holders: ...


@dataclass(frozen=True)
class _Cut:
    """How the ranks of a group share a tensor."""

    group: Group
    owner: int
    shapes: list[tuple[int, ...]]  # of each rank's piece
    join: Callable[[list[Tensor]], Tensor]
    piece: Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class Route:
    shard: Shard
    owner: int
    is_tied: bool  # whether other pipeline stages hold it too
    copies: list[tuple[Group, int]]  # each group in which it is copied, with the rank that speaks for it
    cuts: tuple[_Cut | None, _Cut | None]  # by ZeRO, and by tensor or expert parallelism

    @property
    def of_experts(self) -> bool:
        """Whether it travels in the groups of experts."""
        return bool(self.shard.placement.split and self.shard.placement.split.of_experts)

    @property
    def sends(self) -> bool:
        """Whether this rank's shard goes into the whole."""
        return all(group.rank == source for group, source in self.copies)

    def reaches(self, level: int) -> bool:
        """Whether this rank still has the tensor once the first `level` cuts are joined."""
        return self.sends and all(cut.group.rank == cut.owner for cut in self.cuts[:level] if cut)

    @property
    def ends_here(self) -> bool:
        return self.reaches(len(self.cuts))


class Owners:
    def __init__(self, model: ShardedWeights) -> None:
        self.model, self.device = model, model.mesh.device
        self._size = model.mesh.copies.size * model.mesh.tensor.size

    def assign(self, costs: Mapping[Shard, int], loads: Counter[int]) -> dict[Shard, int]:
        """Gives each tensor, in order of falling cost, to the rank with the least load so far, and adds to `loads`."""
        owners = {}
        for shard in sorted(costs, key=lambda shard: -costs[shard]):
            owners[shard] = owner = min(range(self._size), key=loads.__getitem__)
            loads[owner] += costs[shard]
        return owners

    def route(self, shard: Shard, owner: int, *, is_stack: bool = False) -> Route:
        """A tensor that `is_stack` of separate matrices stays cut along its first dimension."""
        mesh, placement, split = self.model.mesh, shard.placement, shard.placement.split
        shards, replicas = mesh.bucket_groups(sharded=placement.parts > 1, experts=bool(split and split.of_experts))
        parts = split.group(mesh) if split else mesh.tensor
        rest, tensor_rank = divmod(owner, parts.size)
        shard_rank, replica = divmod(rest, replicas.size)
        ties = mesh.ties.get(self.model.holders[shard.parameter])
        copies = [(ties or mesh.alone, 0), (replicas, replica), (mesh.alone if split else mesh.tensor, tensor_rank)]
        by_zero = by_tensor = None
        held = shard.shape
        if placement.parts > 1 and not (is_stack and _is_sharded_by_matrix(placement)):
            shapes, held = [placement.local_shape(part) for part in range(placement.parts)], placement.shape
            by_zero = _Cut(shards, shard_rank, shapes, partial(_join_shards, placement), placement.cut)
        if split and not (is_stack and split.dim == 0):
            lengths = [split.shape_of(part)[split.dim] for part in range(split.parts)]
            shapes = [(*held[: split.dim], length, *held[split.dim + 1 :]) for length in lengths]
            by_tensor = _Cut(parts, tensor_rank, shapes, split.join, lambda t, p: replace(split, part=p).cut(t))
        copies = [(group, source) for group, source in copies if group.size > 1]
        return Route(shard, owner, ties is not None, copies, (by_zero, by_tensor))

    def rounds(self, routes: Iterable[Route]) -> Iterator[list[Route]]:
        """Yields the routes in batches of bounded memory. Tied tensors come last, in the same order on every stage."""
        batch: list[Route] = []
        tied: list[Route] = []
        held: Counter[int] = Counter()
        for route in routes:
            if route.is_tied:
                tied.append(route)
                continue
            numel = math.prod(route.shard.placement.whole_shape)
            if held[route.owner] and held[route.owner] + numel > ROUND_ELEMENTS:
                yield batch
                batch, held = [], Counter()
            batch.append(route)
            held[route.owner] += numel
        if batch:
            yield batch
        yield from ([route] for route in sorted(tied, key=lambda route: route.shard.placement.names[0]))

    def gather(self, pieces: dict[Route, Tensor]) -> dict[Route, Tensor]:
        """Turns the shards of the routes that this rank `sends` into the whole tensors that it owns. Collective."""
        for level, of_experts in product(range(2), (False, True)):
            by_name = sorted(pieces, key=lambda route: route.shard.placement.names[0])
            cuts = {route: cut for route in by_name if route.of_experts == of_experts and (cut := route.cuts[level])}
            if not cuts:
                continue
            group = next(iter(cuts.values())).group
            ours = [route for route, cut in cuts.items() if cut.owner == group.rank]
            dtype = pieces[next(iter(cuts))].dtype
            outgoing = [[pieces.pop(r) for r, cut in cuts.items() if cut.owner == rank] for rank in range(group.size)]
            shapes = [[cuts[route].shapes[rank] for route in ours] for rank in range(group.size)]
            arrived = self._all_to_all(group, outgoing, shapes, dtype, f"gather of {_names(cuts)} at their owners")
            for route, *parts in zip(ours, *arrived, strict=True):
                pieces[route] = cuts[route].join(parts)
        return pieces

    def scatter(
        self, routes: Sequence[Route], wholes: dict[Route, Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Yields this rank's shard of every route's result, and empties `wholes`. Collective."""
        for level, of_experts in product(reversed(range(2)), (False, True)):
            alike = (route for route in routes if route.of_experts == of_experts)
            cuts = {route: cut for route in alike if route.reaches(level) and (cut := route.cuts[level])}
            if not cuts:
                continue
            group = next(iter(cuts.values())).group
            by_owner = [[route for route, cut in cuts.items() if cut.owner == rank] for rank in range(group.size)]
            ours = {route: wholes.pop(route) for route in by_owner[group.rank]}
            outgoing = [[cuts[route].piece(ours[route], rank) for route in ours] for rank in range(group.size)]
            shapes = [[cuts[route].shapes[group.rank] for route in theirs] for theirs in by_owner]
            ours.clear()
            arrived = self._all_to_all(group, outgoing, shapes, dtype, f"scatter of {_names(cuts)} from their owners")
            for theirs, parts in zip(by_owner, arrived, strict=True):
                wholes.update(zip(theirs, parts, strict=True))
        for route in routes:
            yield route.shard, self._spread(route, wholes.pop(route, None), dtype)

    def _spread(self, route: Route, piece: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Broadcasts a shard's result along the copied axes, one after another."""
        if piece is None:
            piece = torch.empty(route.shard.shape, dtype=dtype, device=self.device)
        for index, (group, source) in reversed(list(enumerate(route.copies))):
            if piece.numel() and all(outer.rank == its_source for outer, its_source in route.copies[:index]):
                piece = piece.to(self.device).contiguous()
                group.broadcast(piece, source, what=f"broadcast of the update of {_names([route])}").wait()
        return piece

    def _all_to_all(
        self,
        group: Group,
        outgoing: list[list[Tensor]],
        shapes: list[list[tuple[int, ...]]],
        dtype: torch.dtype,
        what: str,
    ) -> list[list[Tensor]]:
        """Sends `outgoing[r]` to rank r, and returns tensors of `shapes[r]` from it. It empties `outgoing`."""
        sent = [sum(piece.numel() for piece in pieces) for pieces in outgoing]
        received = [sum(map(math.prod, theirs)) for theirs in shapes]
        source = torch.empty(sum(sent), dtype=dtype, device=self.device)
        for row in source.split(sent):
            pieces = outgoing.pop(0)
            for place, piece in zip(_views(row, [piece.shape for piece in pieces]), pieces, strict=True):
                place.copy_(piece)
        output = source.new_empty(sum(received))
        group.all_to_all(output, source, received, sent, what=what).wait()
        return [_views(row, theirs) for row, theirs in zip(output.split(received), shapes, strict=True)]


def _is_sharded_by_matrix(placement: Placement) -> bool:
    """Whether ZeRO shards the first dimension, on every rank of a tensor group. Their shapes may differ."""
    split = placement.split
    shapes = [split.shape_of(part) for part in range(split.parts)] if split else [placement.shape]
    return all(replace(placement, shape=shape).dim == 0 for shape in shapes)


def _join_shards(placement: Placement, parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, placement.dim).view(placement.shape)


def _views(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _names(routes: Iterable[Route]) -> str:
    return some([route.shard.placement.names[0] for route in routes])
