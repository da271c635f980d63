"""Attention from torch's matmuls, one tile of scores at a time, for what no fused kernel takes.

It follows FlashAttention's algorithm: an online softmax in forward, and scores that are computed again in backward.
Tensors are [key heads, tokens, query heads of one key head, width] here, so that one matmul serves a group of heads.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.model.fusion.attention.documents import first_visible
from phalanx.model.fusion.attention.interface import AttentionInputs, AttentionOutputs, as_rows, end_to_end

# Queries and keys of a tile. There are no fewer keys than queries, so that one tile holds the whole diagonal.
TILES = {"cpu": (128, 512), "cuda": (512, 1024)}


class Tiled:
    def forward(self, problem: AttentionInputs) -> AttentionOutputs:
        tiles = _Tiles(problem)
        out = torch.empty_like(tiles.query)
        log_sums = out.new_empty(out.shape[:3], dtype=torch.float32)
        with problem.seeded():
            for queries in tiles.query_spans():
                first, *earlier = tiles.key_spans(queries)
                scores = tiles.hide(tiles.scores(queries, first), queries, first)
                top = scores.amax(-1, keepdim=True)  # finite, since each query sees itself
                total, summed = tiles.weigh(scores, top, first)
                for keys in earlier:
                    scores = tiles.hide(tiles.scores(queries, keys), queries, keys)
                    higher = torch.maximum(top, scores.amax(-1, keepdim=True))
                    fade, top = (top - higher).exp_(), higher
                    weight, values = tiles.weigh(scores, top, keys)
                    total, summed = weight.addcmul_(total, fade), values.addcmul_(summed, fade)
                _rows_of(out, queries).copy_(summed.div_(total))
                _rows_of(log_sums[..., None], queries).copy_(top + total.log())
        return AttentionOutputs(_ungrouped(out, len(problem.query)), log_sums.transpose(1, 2).flatten(0, 1))

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        tiles, cap = _Tiles(problem), problem.soft_cap
        grad, out = tiles.grouped(grad), tiles.grouped(result.out)
        log_sums = result.log_sums.float().unflatten(0, (len(grad), -1)).transpose(1, 2).contiguous()[..., None]
        query_grad = torch.empty_like(tiles.query)
        key_grad, value_grad = (torch.zeros_like(each, dtype=torch.float32) for each in (tiles.key, tiles.value))
        with problem.seeded():
            for queries in tiles.query_spans():
                query, out_grad = _rows_of(tiles.query, queries), _rows_of(grad, queries)
                mean_grad = (out_grad.float() * _rows_of(out, queries)).sum(-1, keepdim=True)
                summed = torch.zeros_like(query, dtype=torch.float32)
                for keys in tiles.key_spans(queries):
                    scores = tiles.scores(queries, keys)
                    slope = problem.scale if cap is None else (1 - (scores / cap).square_()).mul_(problem.scale)
                    weights = _exp_(tiles.hide(scores, queries, keys).sub_(_rows_of(log_sums, queries)))
                    kept = tiles.drop(weights)
                    weight_grad = _matmul(out_grad, tiles.value[:, keys].mT)
                    score_grad = weight_grad.mul_(kept).addcmul_(weights, mean_grad, value=-1).mul_(slope)
                    value_grad[:, keys] += _matmul(kept.mT, out_grad)
                    key_grad[:, keys] += _matmul(score_grad.mT, query)
                    summed += _matmul(score_grad, tiles.key[:, keys])
                _rows_of(query_grad, queries).copy_(summed)
        grads = query_grad, key_grad[:, :, None], value_grad[:, :, None]
        return tuple(_ungrouped(each, len(problem.query)) for each in grads)


class _Tiles:
    """Forward and backward visit the tiles in one order, so that they draw the same dropout masks."""

    def __init__(self, problem: AttentionInputs) -> None:
        self._problem, device = problem, problem.query.device
        self._queries, self._keys = TILES[device.type]
        self.query = self.grouped(problem.query)
        self.key, self.value = (self.grouped(each)[:, :, 0] for each in (problem.key, problem.value))
        self._tokens = torch.arange(problem.bounds[-1], dtype=torch.int32, device=device)
        self._firsts = first_visible(problem.cu_seqlens, self._tokens, problem.window)

    def grouped(self, tensor: Tensor) -> Tensor:
        return end_to_end(tensor).unflatten(1, (self._problem.key.shape[1], -1)).transpose(0, 1).contiguous()

    def query_spans(self) -> Iterator[slice]:
        tokens = len(self._tokens)
        return (slice(start, min(start + self._queries, tokens)) for start in range(0, tokens, self._queries))

    def key_spans(self, queries: slice) -> Iterator[slice]:
        """All that any of the queries sees, from the diagonal backwards."""
        first = self._first_visible(queries.start)
        return (slice(max(stop - self._keys, first), stop) for stop in range(queries.stop, first, -self._keys))

    def scores(self, queries: slice, keys: slice) -> Tensor:
        """In fp32, as [key heads, queries x query heads of one key head, keys]."""
        scores = _matmul(_rows_of(self.query, queries), self.key[:, keys].mT)
        scale, cap = self._problem.scale, self._problem.soft_cap
        return scores.mul_(scale) if cap is None else scores.mul_(scale / cap).tanh_().mul_(cap)

    def hide(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        if keys.stop > queries.start or keys.start < self._first_visible(queries.stop - 1):
            columns = self._tokens[keys]
            hidden = (columns > self._tokens[queries, None]) | (columns < self._firsts[queries, None])
            scores.unflatten(1, (len(hidden), -1)).masked_fill_(hidden[:, None], -torch.inf)
        return scores

    def weigh(self, scores: Tensor, top: Tensor, keys: slice) -> tuple[Tensor, Tensor]:
        """The sums of the weights and of the weighted values, where a score of `top` weighs 1."""
        weights = _exp_(scores.sub_(top))
        return weights.sum(-1, keepdim=True), _matmul(self.drop(weights), self.value[:, keys])

    def drop(self, weights: Tensor) -> Tensor:
        return torch.nn.functional.dropout(weights, self._problem.dropout)

    def _first_visible(self, token: int) -> int:
        """`first_visible`, on the host."""
        bounds, window = self._problem.bounds, self._problem.window
        start = bounds[bisect_right(bounds, token) - 1]
        return start if window is None else max(start, token - window + 1)


def _exp_(scores: Tensor) -> Tensor:
    """On CPU, torch's `exp` is several times slower than its `exp2` for the -inf of hidden scores."""
    return scores.exp_() if scores.is_cuda else scores.mul_(math.log2(math.e)).exp2_()


def _rows_of(tensor: Tensor, queries: slice) -> Tensor:
    return tensor[:, queries].flatten(1, 2)


def _ungrouped(tensor: Tensor, rows: int) -> Tensor:
    return as_rows(tensor.transpose(0, 1).flatten(1, 2), rows)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """With a result in fp32. A GPU multiplies in the type of `right`, to use its tensor cores."""
    if right.is_cuda and right.itemsize == 2 and torch.cuda.get_device_capability(right.device) >= (8, 0):
        return torch.bmm(left.to(right.dtype), right, torch.float32)
    return torch.bmm(left.float(), right.float())
