"""Causal attention, a document at a time, so that no work is spent above the diagonal or across packed documents.

The documents are read from the mask itself, and only from a mask that says nothing else.
"""

import zlib
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import wrap_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.fusion.calls import are_plain, blank_heads, by_autograd, is_served, launch, misses_amx

_LEAD = 3  # about how many of torch's threads one of the native kernel's is worth
_SHORTEST_MEAN = 16  # of documents for FlashAttention, whose backward pads its fp32 sums by 128 positions for each


class Documents(NamedTuple):
    spans: list[tuple[int, int, int]]  # row, start and length, in order
    ends: Tensor | None = None  # on a card: 0, and where each ends in the rows laid end to end


_found = WeakIdKeyDictionary()  # by mask, with its version: every layer gets the same one


@wrap_torch_function(lambda query, key, value, mask, scale: (query, key, value, mask))
def causal_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Of [rows, heads, positions, width]. A boolean `mask` [rows, 1, positions, positions] takes causality's place."""
    rows, heads, length, _ = query.shape
    options: dict[str, Any] = {"scale": scale, "enable_gqa": key.shape[1] != heads}
    if _is_for_a_kernel(query, key, value) and (documents := _documents(mask, rows, length)):
        if query.is_meta or _pays(query, len(documents.spans) * key.shape[1]):
            return _Attention.apply(query, key, value, documents.spans, scale)
        if mask is not None and query.is_cpu:
            pieces = (_end_to_end(each).split([size for *_, size in documents.spans]) for each in (query, key, value))
            outs = (
                scaled_dot_product_attention(_as_rows(q, 1), _as_rows(k, 1), _as_rows(v, 1), is_causal=True, **options)
                for q, k, v in zip(*pieces, strict=True)
            )
            joined, blank = _as_rows(torch.cat([_end_to_end(out) for out in outs]), rows), torch.empty_like(query)
            return joined if joined.stride() == blank.stride() else blank.copy_(joined)
        if documents.ends is not None and _has_flash(query) and _SHORTEST_MEAN * len(documents.spans) <= rows * length:
            ends, longest = documents.ends, max(size for *_, size in documents.spans)
            tensors = (_end_to_end(each).contiguous() for each in (query, key, value))
            flash = torch.ops.aten._flash_attention_forward
            return _as_rows(flash(*tensors, ends, ends, longest, longest, 0.0, True, False, scale=scale)[0], rows)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, **options)


def _is_for_a_kernel(*tensors: Tensor) -> bool:
    """Otherwise torch may use its formula, which a script can differentiate twice. The switch holds for the CPU too."""
    return are_plain(*tensors) and all(t.stride(3) == 1 for t in tensors) and torch.backends.cuda.flash_sdp_enabled()


def _pays(query: Tensor, tasks: int) -> bool:
    """Torch's kernel can give each query head a thread."""
    if query.is_cuda or not is_served(query) or (query.dtype == torch.bfloat16 and misses_amx()):
        return False
    return _LEAD * tasks >= min(torch.get_num_threads(), query.shape[0] * query.shape[1])


def _has_flash(query: Tensor) -> bool:
    fits = query.itemsize == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 192
    usable = torch.backends.cuda.is_flash_attention_available()
    return fits and usable and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _end_to_end(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _as_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor.unflatten(0, (rows, -1)).transpose(1, 2)


def _documents(mask: Tensor | None, rows: int, length: int) -> Documents | None:
    if mask is None or mask.is_meta:
        return Documents([(row, 0, length) for row in range(rows)])
    if type(mask) is not Tensor or mask.is_inference():
        return None
    # A write through `.data` or numpy leaves the version as it was.
    version = zlib.crc32(mask.contiguous().numpy().data) if mask.is_cpu else mask._version
    if _found.get(mask, (None,))[0] != version:
        _found[mask] = version, _read(mask[:, 0])
    return _found[mask][1]


def _read(mask: Tensor) -> Documents | None:
    """On a card this waits for it once, as transformers did when it decided to make the mask."""
    begins = torch.nn.functional.pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    numbers = begins.cumsum(1)
    is_other = (numbers[:, :, None] == numbers[:, None]).tril_().ne_(mask).any()
    if (flags := torch.cat([begins.flatten(), is_other[None]]).cpu())[-1]:
        return None
    starts = [*flags[:-1].nonzero()[:, 0].tolist(), begins.numel()]
    spans = [(start // mask.shape[1], start % mask.shape[1], end - start) for start, end in pairwise(starts)]
    ends = torch.tensor(starts, dtype=torch.int32).to(mask.device, non_blocking=True) if mask.is_cuda else None
    return Documents(spans, ends)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Any, scale: float) -> Tensor:
        normalizers = query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
        out = torch.empty_like(query)  # laid out as torch's is, since the model may take a view of it
        ctx.spans, ctx.scale, tensors = spans, scale, (query, key, value, out, normalizers)
        _attend(tensors, spans, scale)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable  # as torch's own is
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not are_plain(grads[0], saved[0]):
            numbers = torch.repeat_interleave(torch.tensor([size for *_, size in ctx.spans])).view(
                len(saved[0]), 1, -1, 1
            )
            mask = (numbers == numbers.mT).tril().to(saved[0].device)
            plain = partial(scaled_dot_product_attention, attn_mask=mask, scale=ctx.scale, enable_gqa=True)
            with torch.autocast("cpu", enabled=False):
                return *by_autograd(plain, grads[0], *saved[:3]), None, None
        outs = [blank_heads(tensor) for tensor in saved[:3]]
        _attend((*saved, grads[0], *outs), ctx.spans, ctx.scale)
        return *outs, None, None


def _attend(tensors: tuple[Tensor, ...], spans: Any, scale: float) -> None:
    dense = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in tensors]
    places = [(tensor.data_ptr(), *(tensor.itemsize * step for step in tensor.stride()[:3])) for tensor in dense]
    query, key = tensors[:2]
    launch("attend", query, places, spans, query.shape[1], key.shape[1], query.shape[3], scale)
