"""Attention from torch's matmuls, one tile of scores at a time, for what no fused kernel takes.

It follows FlashAttention's algorithm: an online softmax in forward, and scores that are computed again in backward.
Tensors are [kv heads, tokens, query heads of one kv head, width] here, so that one matmul serves a group of heads.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.model.fusion.attention.documents import first_visible
from phalanx.model.fusion.attention.interface import AttentionInputs, AttentionOutputs, from_varlen, to_varlen

# Queries and keys of a tile. There are no fewer keys than queries, so that one tile holds the whole diagonal.
TILES = {"cpu": (128, 512), "cuda": (512, 1024)}


class TiledKernel:
    def forward(self, problem: AttentionInputs) -> AttentionOutputs:
        tiles = _Tiles(problem)
        out = torch.empty_like(tiles.query)
        log_sums = out.new_empty(out.shape[:3], dtype=torch.float32)
        with problem.seeded():
            for queries in tiles.query_spans():
                first, *earlier = tiles.key_spans(queries)
                scores = tiles.mask_(tiles.scores(queries, first), queries, first)
                top = scores.amax(-1, keepdim=True)  # finite, since each query sees itself
                total, summed = tiles.weighted_sums(scores, top, first)
                for keys in earlier:
                    scores = tiles.mask_(tiles.scores(queries, keys), queries, keys)
                    new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
                    rescale, top = (top - new_top).exp_(), new_top
                    weight, values = tiles.weighted_sums(scores, top, keys)
                    total, summed = weight.addcmul_(total, rescale), values.addcmul_(summed, rescale)
                _query_tile(out, queries).copy_(summed.div_(total))
                _query_tile(log_sums[..., None], queries).copy_(top + total.log())
        return AttentionOutputs(_ungrouped(out, len(problem.query)), log_sums.transpose(1, 2).flatten(0, 1))

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        tiles, cap = _Tiles(problem), problem.soft_cap
        grad, out = tiles.grouped(grad), tiles.grouped(result.out)
        log_sums = result.log_sums.float().unflatten(0, (len(grad), -1)).transpose(1, 2).contiguous()[..., None]
        query_grad = torch.empty_like(tiles.query)
        key_grad, value_grad = (torch.zeros_like(each, dtype=torch.float32) for each in (tiles.key, tiles.value))
        with problem.seeded():
            for queries in tiles.query_spans():
                query, out_grad = _query_tile(tiles.query, queries), _query_tile(grad, queries)
                mean_grad = (out_grad.float() * _query_tile(out, queries)).sum(-1, keepdim=True)
                summed = torch.zeros_like(query, dtype=torch.float32)
                for keys in tiles.key_spans(queries):
                    scores = tiles.scores(queries, keys)
                    slope = problem.scale if cap is None else (1 - (scores / cap).square_()).mul_(problem.scale)
                    weights = _exp_(tiles.mask_(scores, queries, keys).sub_(_query_tile(log_sums, queries)))
                    kept = tiles.dropout(weights)
                    weight_grad = _matmul(out_grad, tiles.value[:, keys].mT)
                    score_grad = weight_grad.mul_(kept).addcmul_(weights, mean_grad, value=-1).mul_(slope)
                    value_grad[:, keys] += _matmul(kept.mT, out_grad)
                    key_grad[:, keys] += _matmul(score_grad.mT, query)
                    summed += _matmul(score_grad, tiles.key[:, keys])
                _query_tile(query_grad, queries).copy_(summed)
        grads = query_grad, key_grad[:, :, None], value_grad[:, :, None]
        return tuple(_ungrouped(each, len(problem.query)) for each in grads)


class _Tiles:
    """Walks over the tiles. Forward and backward do so in one order, so that they draw the same dropout masks."""

    def __init__(self, problem: AttentionInputs) -> None:
        self._problem, device = problem, problem.query.device
        self._queries, self._keys = TILES[device.type]
        self.query = self.grouped(problem.query)
        self.key, self.value = (self.grouped(each)[:, :, 0] for each in (problem.key, problem.value))
        self._tokens = torch.arange(problem.bounds[-1], dtype=torch.int32, device=device)
        self._firsts = first_visible(problem.cu_seqlens, self._tokens, problem.window)

    def grouped(self, tensor: Tensor) -> Tensor:
        return to_varlen(tensor).unflatten(1, (self._problem.key.shape[1], -1)).transpose(0, 1).contiguous()

    def query_spans(self) -> Iterator[slice]:
        tokens = len(self._tokens)
        return (slice(start, min(start + self._queries, tokens)) for start in range(0, tokens, self._queries))

    def key_spans(self, queries: slice) -> Iterator[slice]:
        """Yields the tiles of keys that any of the queries sees, from the diagonal backwards."""
        first = self._first_visible(queries.start)
        return (slice(max(stop - self._keys, first), stop) for stop in range(queries.stop, first, -self._keys))

    def scores(self, queries: slice, keys: slice) -> Tensor:
        """Returns fp32 scores [kv heads, queries x query heads of one kv head, keys]."""
        scores = _matmul(_query_tile(self.query, queries), self.key[:, keys].mT)
        scale, cap = self._problem.scale, self._problem.soft_cap
        return scores.mul_(scale) if cap is None else scores.mul_(scale / cap).tanh_().mul_(cap)

    def mask_(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        if keys.stop > queries.start or keys.start < self._first_visible(queries.stop - 1):
            columns = self._tokens[keys]
            hidden = (columns > self._tokens[queries, None]) | (columns < self._firsts[queries, None])
            scores.unflatten(1, (len(hidden), -1)).masked_fill_(hidden[:, None], -torch.inf)
        return scores

    def weighted_sums(self, scores: Tensor, top: Tensor, keys: slice) -> tuple[Tensor, Tensor]:
        """Returns the sums of the weights and of the weighted values, where a score of `top` weighs 1."""
        weights = _exp_(scores.sub_(top))
        return weights.sum(-1, keepdim=True), _matmul(self.dropout(weights), self.value[:, keys])

    def dropout(self, weights: Tensor) -> Tensor:
        return torch.nn.functional.dropout(weights, self._problem.dropout)

    def _first_visible(self, token: int) -> int:
        """Computes `first_visible` without touching the GPU."""
        bounds, window = self._problem.bounds, self._problem.window
        start = bounds[bisect_right(bounds, token) - 1]
        return start if window is None else max(start, token - window + 1)


def _exp_(scores: Tensor) -> Tensor:
    """Exponentiates in place. On the CPU, `exp` is several times slower than `exp2` for the -inf of masked scores."""
    return scores.exp_() if scores.is_cuda else scores.mul_(math.log2(math.e)).exp2_()


def _query_tile(tensor: Tensor, queries: slice) -> Tensor:
    return tensor[:, queries].flatten(1, 2)


def _ungrouped(tensor: Tensor, batch: int) -> Tensor:
    return from_varlen(tensor.transpose(0, 1).flatten(1, 2), batch)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies with a result in fp32. A GPU does so in the dtype of `right`, to use its tensor cores."""
    if right.is_cuda and right.itemsize == 2 and torch.cuda.get_device_capability(right.device) >= (8, 0):
        return torch.bmm(left.to(right.dtype), right, torch.float32)
    return torch.bmm(left.float(), right.float())
