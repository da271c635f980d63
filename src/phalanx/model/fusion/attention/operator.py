"""`causal_attention`, and the torch operator behind it, which the compiler keeps whole in its graphs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from phalanx.model.fusion.attention.documents import DocumentMask
from phalanx.model.fusion.attention.interface import AttentionInputs, AttentionOutputs, Formula, log_sum_dtype
from phalanx.model.fusion.attention.kernels import choose_kernel, native_is_faster
from phalanx.model.fusion.dispatch import are_plain, empty_heads
from phalanx.runtime.native import KERNEL_TYPES
from phalanx.runtime.torch_private import is_any_autocast_enabled

# Multiplications for the scores, by the bytes of an element. With fewer, the Python around our kernel outweighs it.
MIN_WORK = {4: 1 << 22, 2: 1 << 18}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: DocumentMask,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attends over [batch, heads, length, width]. Keys and values may have fewer heads, and values may be narrower.

    Scores are capped as `soft_cap * tanh(score / soft_cap)`. `sinks` [heads] are scores of a key that has no value.
    """
    if not mask.is_intact:
        return plain_attention(query, key, value, mask.dense(), scale, soft_cap, sinks, dropout)
    is_only_causal = mask.is_only_causal and soft_cap is None and sinks is None
    fuses = can_fuse(query, key, value)
    if is_only_causal and not (fuses and _beats_torch(query, key, dropout)):
        return functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )
    if not fuses:
        return plain_attention(query, key, value, mask.dense(), scale, soft_cap, sinks, dropout)
    width = value.shape[-1]
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    if width < query.shape[-1]:
        value = functional.pad(value, (0, query.shape[-1] - width))
    sinks = None if sinks is None else sinks.float()
    options = scale, mask.window, soft_cap, dropout
    out = attend(query, key, value, sinks, mask.bounds, mask.cu_seqlens, seed, *options)[0]
    return out if width == query.shape[-1] else out[..., :width]


@wrap_torch_function(lambda query, key, value, *_, **__: (query, key, value))
def causal_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs `attention` as one torch call, which a pipeline can replay."""
    return attention(query, key, value, *args, **kwargs)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, formula: Formula) -> Tensor:
    """Attends under a mask of any kind. Without one, every query sees all keys."""
    scale, soft_cap, sinks, dropout, is_eager = formula
    if isinstance(mask, DocumentMask):
        return attention(query, key, value, mask, scale, soft_cap, sinks, dropout)
    if is_eager:
        return plain_attention(query, key, value, mask, scale, soft_cap, sinks, dropout)
    # torch's kernels for a GPU take either a mask or grouped heads.
    key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Computes attention by its formula, which holds all scores at once."""
    key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))
    scores = query @ key.mT * scale
    if soft_cap is not None:
        scores = (scores / soft_cap).tanh() * soft_cap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return functional.dropout(weights, dropout).to(value.dtype) @ value


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def can_fuse(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether a kernel may run. A script that turns FlashAttention off, on the CPU too, may differentiate twice."""
    if query.dtype not in KERNEL_TYPES or not query.dtype == key.dtype == value.dtype:
        return False
    if value.shape[-1] > query.shape[-1] or is_any_autocast_enabled():
        return False
    return torch.compiler.is_compiling() or (are_plain(query, key, value) and torch.backends.cuda.flash_sdp_enabled())


def _beats_torch(query: Tensor, key: Tensor, dropout: float) -> bool:
    """Whether our kernel is faster on unpacked sequences, where torch's own attention needs no mask either."""
    if dropout or query.is_cuda:
        return False
    if torch.compiler.is_compiling():
        return True
    if query.numel() * query.shape[2] < MIN_WORK[query.itemsize]:
        return False
    return query.is_meta or native_is_faster(query, len(key) * key.shape[1])


@torch.library.custom_op("phalanx::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _kernel_inputs(query, key, value, bounds, cu_seqlens, seed, scale, window, soft_cap, dropout)
    result = choose_kernel(problem).forward(problem)
    if sinks is not None:
        result.out.mul_(_non_sink_share(result.log_sums, sinks, len(query)))
    out_like, log_sums_like, state_like = _outputs(query, device="meta")
    state = torch.empty_like(state_like, device=query.device) if result.rng_state is None else result.rng_state
    return _with_layout_of(result.out, out_like), _with_layout_of(result.log_sums, log_sums_like), state


@torch.library.custom_op("phalanx::attend_backward", mutates_args=())
def attend_backward(
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    rng_state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _kernel_inputs(query, key, value, bounds, cu_seqlens, seed, scale, window, soft_cap, dropout)
    grads = choose_kernel(problem).backward(problem, AttentionOutputs(out, log_sums, rng_state), grad)
    query_grad, key_grad, value_grad = (
        _with_layout_of(each, empty_heads(like, device="meta"))
        for each, like in zip(grads, (query, key, value), strict=True)
    )
    return query_grad, key_grad, value_grad


def _kernel_inputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    dropout: float,
) -> AttentionInputs:
    if window is not None and window >= bounds.diff().max():
        window = None
    number = 0 if seed is None else int(seed)
    return AttentionInputs(query, key, value, bounds.tolist(), cu_seqlens, scale, window, soft_cap, dropout, number)


def _outputs(query: Tensor, *_: Any, device: Any = None) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the outputs. The result has the query's strides, as torch's has, since the model may `view` it."""
    batch, heads, length, _width = query.shape
    log_sums = query.new_empty(heads, batch * length, dtype=log_sum_dtype(query), device=device)
    order = torch.preserve_format if query.stride(3) == 1 else torch.contiguous_format
    out = torch.empty_like(query, device=device, memory_format=order)
    return out, log_sums, query.new_empty(2, dtype=torch.uint64, device=device)


def _with_layout_of(tensor: Tensor, like: Tensor) -> Tensor:
    """Returns the tensor with the dtype and strides that the compiler was promised."""
    strides = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    if tensor.dtype == like.dtype and all(size == 1 or wanted == found for size, wanted, found in strides):
        return tensor.as_strided(like.shape, like.stride()).data  # autograd must not take it for a view
    return torch.empty_like(like, device=tensor.device).copy_(tensor)


def _non_sink_share(log_sums: Tensor, sinks: Tensor, batch: int) -> Tensor:
    """Returns the share of each query's attention that its sink leaves to the keys, as [batch, heads, length, 1]."""
    return (log_sums - sinks[:, None]).sigmoid().float().unflatten(1, (batch, -1)).transpose(0, 1)[..., None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]  # not saved, since offload would move the boundaries between devices


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * (4 + len(ctx.options))
    out, log_sums, rng_state, query, key, value, sinks = ctx.saved_tensors
    sink_grad = None
    if sinks is not None:
        # A kernel that is given the scaled result and a scaled gradient finds the gradient through the softmax's sum.
        share = _non_sink_share(log_sums, sinks, len(query))
        sink_grad = ((grad.float() * out).sum(-1, keepdim=True) * (share - 1)).sum((0, 2, 3))
        grad = (grad * share).to(grad.dtype)
    grads = attend_backward(grad, out, log_sums, rng_state, query, key, value, *ctx.options)
    return *grads, sink_grad, *(None,) * len(ctx.options)


attend.register_fake(_outputs)
attend.register_autograd(_backward, setup_context=_save)
attend_backward.register_fake(lambda *inputs: tuple(empty_heads(each) for each in inputs[4:7]))
