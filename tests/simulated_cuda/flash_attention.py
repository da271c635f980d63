"""`aten._flash_attention_forward` and its backward, with the checks and the semantics of FlashAttention 2.

In varlen form, sequences lie end to end: the query is [total, heads, width], and the key and value have as many heads
or a divisor of that. Queries are taken a block at a time, so memory is linear in the length. Arithmetic is in fp32.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch

from simulated_cuda.extension import device
from simulated_cuda.kernels import ATEN, launch

BLOCK = 128  # queries


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: slice
    hidden: torch.Tensor  # [queries, keys], true where the key is outside the query's window


@dataclass(frozen=True)
class Attention:
    """The settings of one call, and its two kernels."""

    longest_query: int
    longest_key: int
    dropout: float
    scale: float
    left: int | None  # how far a query sees, where None is without limit
    right: int | None

    @classmethod
    def of(cls, query, max_q, max_k, dropout_p, is_causal, *, scale=None, **window):
        require(0 <= dropout_p < 1, "p_dropout must be at least 0 and below 1")
        left, right = window.get("window_size_left"), 0 if is_causal else window.get("window_size_right")
        limits = (None if size is None or size < 0 else size for size in (left, right))
        return cls(max_q, max_k, dropout_p, query.shape[-1] ** -0.5 if scale is None else scale, *limits)

    def forward(self, query, key, value, query_ends, key_ends, rng_state, out, logsumexp):
        for block in self.blocks(query_ends, key_ends, len(query), len(key)):
            scores = self.scores(query, key, block)
            sums = scores.logsumexp(-1, keepdim=True)
            sums.masked_fill_(sums == -torch.inf, torch.inf)  # This is the kernel's value for a query without keys.
            weights = scores.sub_(sums).exp_().mul_(self.dropout_factors(scores.shape, block, rng_state))
            out[block.queries] = ungrouped(weights @ by_head(value, block))
            logsumexp[:, block.queries] = sums.flatten(0, 1)[..., 0]

    def backward(self, grad, query, key, value, out, logsumexp, query_ends, key_ends, rng_state, *grads):
        """Like the real kernel it trusts `out` and `logsumexp`, and recomputes neither."""
        groups = key.shape[1]
        key_grad, value_grad = torch.zeros(2, groups, len(key), key.shape[2])
        for block in self.blocks(query_ends, key_ends, len(query), len(key)):
            sums = logsumexp[:, block.queries, None].unflatten(0, (groups, -1))
            weights = self.scores(query, key, block).sub_(sums).exp_()
            factors = self.dropout_factors(weights.shape, block, rng_state)
            pull = grouped(grad, block, groups)
            mean = (pull * grouped(out, block, groups)).sum(-1, keepdim=True)
            scores_grad = (pull @ by_head(value, block).mT).mul_(factors).sub_(mean).mul_(weights).mul_(self.scale)
            grads[0][block.queries] = ungrouped(scores_grad @ by_head(key, block))
            key_grad[:, block.keys] += scores_grad.flatten(1, 2).mT @ grouped(query, block, groups).flatten(1, 2)
            value_grad[:, block.keys] += weights.mul_(factors).flatten(1, 2).mT @ pull.flatten(1, 2)
        used = slice(int(key_ends[0]), int(key_ends[-1]))  # The rest of the results is never written.
        grads[1][used], grads[2][used] = key_grad[:, used].transpose(0, 1), value_grad[:, used].transpose(0, 1)

    def blocks(self, query_ends, key_ends, total_queries, total_keys):
        query_spans = spans(query_ends, total_queries, self.longest_query)
        key_spans = spans(key_ends, total_keys, self.longest_key)
        for (query_start, query_end), (key_start, key_end) in zip(query_spans, key_spans, strict=True):
            for start in range(query_start, query_end, BLOCK):
                end = min(start + BLOCK, query_end)
                own_keys = torch.arange(start, end) + key_end - query_end  # The last query is at the last key.
                firsts, lasts = torch.full_like(own_keys, key_start), torch.full_like(own_keys, key_end - 1)
                if self.left is not None:
                    firsts = firsts.maximum(own_keys - self.left)
                if self.right is not None:
                    lasts = lasts.minimum(own_keys + self.right)
                keys = slice(int(firsts[0]), max(int(lasts[-1]) + 1, int(firsts[0])))
                positions = torch.arange(keys.start, keys.stop)
                yield Block(slice(start, end), keys, (positions < firsts[:, None]) | (positions > lasts[:, None]))

    def scores(self, query, key, block):
        """Returns [key heads, query heads for each, queries, keys]."""
        products = grouped(query, block, key.shape[1]) @ by_head(key, block).mT
        return products.mul_(self.scale).masked_fill_(block.hidden, -torch.inf)

    def dropout_factors(self, shape, block, rng_state):
        if not self.dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(rng_state.view(torch.int64)[0]) + block.queries.start)
        return torch.rand(shape, generator=generator).ge_(self.dropout).div_(1 - self.dropout)


def spans(ends, total, longest):
    """The real kernel does not check these. It reads outside the tensors, or leaves results unwritten."""
    found = list(pairwise(ends.tolist()))
    require(all(0 <= start <= end <= total for start, end in found), f"cu_seqlens must rise from 0 to at most {total}")
    require(all(end - start <= longest for start, end in found), f"a sequence is longer than max_seqlen, {longest}")
    return found


def grouped(tensor, block, groups):
    return tensor[block.queries].float().transpose(0, 1).unflatten(0, (groups, -1))


def ungrouped(tensor):
    return tensor.flatten(0, 1).transpose(0, 1)


def by_head(tensor, block):
    return tensor[block.keys].float().transpose(0, 1)[:, None]


def check_arguments(query, key, value, query_ends, key_ends):
    require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query_ends is not None and key_ends is not None, "the simulated FlashAttention has only the varlen form")
    for name, ends in (("cu_seqlens_q", query_ends), ("cu_seqlens_k", key_ends)):
        require(ends.dtype == torch.int32, f"{name} must have dtype int32")
        require(ends.is_cuda, f"{name} must be on CUDA")
        require(ends.is_contiguous(), f"{name} must be contiguous")
        require(ends.shape == (query_ends.numel(),), f"{name} must have shape (batch_size + 1)")
    require(len(query_ends) > 1, "batch size must be positive")
    require(query.dim() == key.dim() == 3, "query and key must have shape (total, num_heads, head_size)")
    require(key.shape == value.shape and key.shape[2] == query.shape[2], "k and v must have the head size of q")
    require(query.shape[2] <= 256, "FlashAttention only supports head dimension at most 256")
    require(query.shape[2] % 8 == 0, "head_size must be a multiple of 8")
    require(query.shape[1] % key.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    for tensor in (query, key, value):
        require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        # The kernel loads 16 bytes at a time, and faults on any other address.
        steps = [step for step, size in zip(tensor.stride()[:2], tensor.shape, strict=False) if size > 1]
        require(all(step % 8 == 0 for step in (tensor.storage_offset(), *steps)), "CUDA error: misaligned address")


def forward(query, key, value, query_ends, key_ends, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options):
    check_arguments(query, key, value, query_ends, key_ends)
    lacking = [name for name in ("seqused_k", "alibi_slopes", "block_table") if options.get(name) is not None]
    require(not (lacking or return_debug_mask), f"the simulated FlashAttention lacks {lacking or 'return_debug_mask'}")
    attention = Attention.of(query, max_q, max_k, dropout_p, is_causal, **options)
    out, logsumexp = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    rng_state = query.new_empty(2, dtype=torch.uint64)
    if dropout_p:
        rng_state.view(torch.int64).fill_(device.draw_kernel_seed(query.device.index))
    reads = [query, key, value, query_ends, key_ends, rng_state]
    launch("flash_attention_forward", attention.forward, reads=reads, writes=[out, logsumexp])
    return out, logsumexp, rng_state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def backward(grad, query, key, value, out, logsumexp, query_ends, key_ends, *settings, **options):
    max_q, max_k, dropout_p, is_causal, rng_state, _ = settings
    check_arguments(query, key, value, query_ends, key_ends)
    require(grad.dtype == out.dtype == query.dtype, "query, out and dout must have the same dtype")
    require(grad.shape == out.shape == query.shape, "out and dout must have shape (total_q, num_heads, head_size)")
    total, heads, width = query.shape
    is_as_returned = (
        logsumexp.dtype == torch.float32 and logsumexp.shape == (heads, total) and logsumexp.is_contiguous()
    )
    require(is_as_returned, "the kernel reads logsumexp as contiguous fp32 of shape (num_heads, total_q)")
    attention = Attention.of(query, max_q, max_k, dropout_p, is_causal, **options)
    grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
    # The real kernel's scratch memory counts towards the peak: fp32 sums for the query's gradient, padded for each
    # sequence, and the key's and value's gradients for every query head.
    scratch = [query.new_empty(total + 128 * (len(query_ends) - 1), heads, -(-width // 32) * 32, dtype=torch.float32)]
    if key.shape[1] != heads:
        scratch.append(key.new_empty(2, len(key), heads, width))
    state = rng_state if dropout_p else query.new_empty(0)
    reads = [grad.contiguous(), query, key, value, out.contiguous(), logsumexp, query_ends, key_ends, state]
    launch("flash_attention_backward", attention.backward, reads=reads, writes=grads)
    return tuple(grads)


def install():
    torch.backends.cuda.is_flash_attention_available = lambda: True
    ATEN.impl("_flash_attention_forward", forward, "CUDA")
    ATEN.impl("_flash_attention_backward", backward, "CUDA")
