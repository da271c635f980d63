"""Causal attention with the keys and values passed round a ring, for a group that has more ranks than heads to share.

The ranks form teams, each with a share of the heads. A team deals out the tokens of each document in turn, so that
each rank has a *stripe* (Brandon et al., "Striped Attention", 2023). Attention between any two stripes is then causal
attention over the same documents, shortened. So the work is even however documents are packed, and our kernels do it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from phalanx.model.fusion.attention.interface import AttentionInputs, AttentionOutputs, Formula, log_sum_dtype
from phalanx.model.fusion.attention.kernels import choose_kernel
from phalanx.model.kept_outputs import keeping_nothing
from phalanx.parallel.context.collectives import all_to_all
from phalanx.parallel.context.cut import Cut
from phalanx.parallel.context.rows import as_index, rows_of_sequences


@dataclass(frozen=True)
class _Documents:
    bounds: list[int]
    cu_seqlens: Tensor

    @staticmethod
    def of(lengths: np.ndarray, device: torch.device) -> "_Documents":
        bounds = np.append(0, lengths[lengths > 0].cumsum()).astype(np.int32)
        return _Documents(bounds.tolist(), as_index(bounds, device))


@dataclass(frozen=True)
class Stripes:
    """How a rank's run of tokens becomes its stripe. Documents are padded at their ends, to one length in all."""

    ring: int  # the ranks of a team, which are neighbours
    order: Tensor  # this rank's tokens, by their stripe
    inverse: Tensor
    sent: list[int]
    received: list[int]
    slots: Tensor  # each received token's place in the stripe
    documents: _Documents
    # A stripe sees the tokens of a later one only from its own second token on.
    shifted_documents: _Documents
    shifted_queries: Tensor

    def deal(self, cut: Cut, x: Tensor) -> Tensor:
        """Turns [batch, own tokens, team, heads, width] into [stripe's tokens, heads, width]."""
        rows = x.flatten(0, 1).transpose(0, 1).index_select(1, self.order).flatten(0, 1)
        rows = all_to_all(rows, cut.group, self.sent, self.received, cut.label)
        return rows.new_zeros(self.documents.bounds[-1], *rows.shape[1:]).index_put((self.slots,), rows)

    def collect(self, cut: Cut, x: Tensor) -> Tensor:
        """Inverts `deal`."""
        rows = all_to_all(x.index_select(0, self.slots), cut.group, self.received, self.sent, cut.label)
        by_team = rows.unflatten(0, (cut.group.size // self.ring, -1))
        return by_team.transpose(0, 1).index_select(0, self.inverse).unflatten(0, (cut.batch, -1))


def find_stripes(cut: Cut, ring: int, bounds: tuple[int, ...], device: torch.device) -> Stripes:
    return _stripes(cut.batch, cut.length, cut.group.size, cut.group.rank, ring, bounds, device)


@lru_cache(maxsize=4)  # the layers of one forward share them, and so does its recomputation
def _stripes(
    batch: int, length: int, size: int, rank: int, ring: int, bounds: tuple[int, ...], device: torch.device
) -> Stripes:
    lengths, owners = np.diff(bounds), rows_of_sequences(batch, length, size).owners.ravel()
    turn, stripe = np.divmod(np.arange(batch * length) - np.repeat(bounds[:-1], lengths), ring)
    short = -(-lengths // ring)
    starts = short.cumsum() - short
    slots = turn + starts.repeat(lengths)
    own, is_dealt = stripe[owners == rank], stripe == rank % ring
    order = np.argsort(own, kind="stable")
    return Stripes(
        ring=ring,
        order=as_index(order, device),
        inverse=as_index(np.argsort(order), device),
        sent=np.bincount(own, minlength=ring).tolist() * (size // ring),
        received=np.bincount(owners[is_dealt], minlength=size).tolist(),
        slots=as_index(slots[is_dealt][np.argsort(owners[is_dealt], kind="stable")], device),
        documents=_Documents.of(short, device),
        shifted_documents=_Documents.of(short - 1, device),
        shifted_queries=as_index(np.delete(np.arange(short.sum()), starts), device),
    )


def ring_attention(cut: Cut, stripes: Stripes, qkv: Tensor, heads: int, window: int | None, formula: Formula) -> Tensor:
    """Takes a stripe's [tokens, `heads` of queries + heads of keys + heads of values, width]."""
    seed = int(torch.randint(2**61, (), device="cpu")) if formula.dropout else 0
    sinks = None if formula.sinks is None else formula.sinks.float()
    ring = _Ring(cut, stripes, heads, window, formula._replace(sinks=None), seed)
    with keeping_nothing():  # selective recomputation would keep an output for each step
        return _RingAttention.apply(qkv, sinks, ring)


@dataclass(frozen=True)
class _Step:
    """The attention of this rank's stripe to the one that lies `distance` ranks before it."""

    distance: int
    problem: AttentionInputs | None  # None if no query sees any key
    queries: Tensor | slice
    keys: Tensor | slice


@dataclass(frozen=True)
class _Ring:
    cut: Cut
    stripes: Stripes
    heads: int
    window: int | None
    formula: Formula
    seed: int

    def steps(self, qkv: Tensor, what: str) -> Iterator[_Step]:
        """Passes the keys and values on while the caller computes with them."""
        steps = min(self.stripes.ring, self.window or self.stripes.ring)
        query, pair = qkv[:, : self.heads], qkv[:, self.heads :].contiguous()
        for distance in range(steps - 1):
            following = torch.empty_like(pair)
            work = self.send(following, pair, 1, what)
            yield self._step(distance, query, pair)
            work.wait()
            pair = following
        yield self._step(steps - 1, query, pair)

    def send(self, output: Tensor, source: Tensor, distance: int, what: str) -> Any:
        """Sends to the rank that lies `distance` further round the ring."""
        group, ring = self.cut.group, self.stripes.ring
        first, sent, received = group.rank - group.rank % ring, [0] * group.size, [0] * group.size
        sent[first + (group.rank + distance) % ring] = received[first + (group.rank - distance) % ring] = len(source)
        return group.all_to_all(output, source, received, sent, what=f"all-to-all for {what}")

    def _step(self, distance: int, query: Tensor, pair: Tensor) -> _Step:
        stripes, formula = self.stripes, self.formula
        queries: Tensor | slice = slice(None)
        keys, documents = queries, stripes.documents
        if distance > self.cut.group.rank % stripes.ring:
            queries, keys, documents = stripes.shifted_queries, stripes.shifted_queries - 1, stripes.shifted_documents
        if not documents.bounds[-1]:
            return _Step(distance, None, queries, keys)
        window = None if self.window is None else -(-(self.window - distance) // stripes.ring)
        key, value = _by_head(pair[keys]).chunk(2, 1)
        problem = AttentionInputs(
            query=_by_head(query[queries]),
            key=key,
            value=value,
            bounds=documents.bounds,
            cu_seqlens=documents.cu_seqlens,
            scale=formula.scale,
            window=None if window is None or window >= np.diff(documents.bounds).max() else window,
            soft_cap=formula.soft_cap,
            dropout=formula.dropout,
            seed=self.seed + distance,
        )
        return _Step(distance, problem, queries, keys)


class _RingAttention(Function):
    """Merges the steps by their log-sum-exps. Given the merged ones, a kernel's backward finds its step's share."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sinks: Tensor | None, ring: _Ring) -> Tensor:
        out = qkv.new_zeros(len(qkv), ring.heads, qkv.shape[2], dtype=torch.float32)
        log_sums = qkv.new_full(out.shape[:2], -torch.inf, dtype=log_sum_dtype(qkv))
        if sinks is not None:
            log_sums.copy_(sinks)
        ctx.ring, ctx.rng_states = ring, {}
        for step in ring.steps(qkv, f"the ring of {ring.cut.label}"):
            if step.problem:
                result = choose_kernel(step.problem).forward(step.problem)
                ctx.rng_states[step.distance], own = result.rng_state, result.log_sums.T.to(log_sums.dtype)
                merged = torch.logaddexp(log_sums[step.queries], own)
                share = (own - merged).exp().float()[..., None]
                out[step.queries] = out[step.queries].lerp_(_by_token(result.out).float(), share)
                log_sums[step.queries] = merged
        out = out.to(qkv.dtype)
        ctx.save_for_backward(qkv, sinks, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, sinks, out, log_sums), grad, ring = ctx.saved_tensors, grads[0], ctx.ring
        total, what = torch.zeros_like(qkv, dtype=torch.float32), f"the gradient of the ring of {ring.cut.label}"
        for step in ring.steps(qkv, what):
            pair_grad, queries = qkv.new_zeros(len(qkv), qkv.shape[1] - ring.heads, qkv.shape[2]), step.queries
            if step.problem:
                merged = _by_head(out[queries]), log_sums[queries].T.contiguous(), ctx.rng_states[step.distance]
                kernel = choose_kernel(step.problem)
                query_grad, *others = kernel.backward(step.problem, AttentionOutputs(*merged), _by_head(grad[queries]))
                total[queries, : ring.heads] += _by_token(query_grad)
                pair_grad[step.keys] = torch.cat([_by_token(each) for each in others], 1).to(qkv.dtype)
            if step.distance:
                theirs, pair_grad = pair_grad, torch.empty_like(pair_grad)
                ring.send(pair_grad, theirs, -step.distance, what).wait()
            total[:, ring.heads :] += pair_grad
        if sinks is None:
            return total.to(qkv.dtype), None, None
        sink_grad = -((sinks - log_sums).exp().float() * (grad.float() * out).sum(-1)).sum(0)
        return total.to(qkv.dtype), sink_grad, None


def _by_head(x: Tensor) -> Tensor:
    """Views [tokens, heads, width] as the kernels' [1, heads, tokens, width]."""
    return x.transpose(0, 1)[None]


def _by_token(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
