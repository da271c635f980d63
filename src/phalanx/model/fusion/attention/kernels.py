"""The fused attention kernels, and the choice among them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from phalanx.model.fusion.attention.interface import (
    AttentionInputs,
    AttentionKernel,
    AttentionOutputs,
    from_varlen,
    to_varlen,
)
from phalanx.model.fusion.attention.tiled import TiledKernel
from phalanx.model.fusion.dispatch import empty_heads, has_kernel, lacks_amx_build, launch

aten = torch.ops.aten
_NATIVE_SPEEDUP = 3  # roughly, for each thread, over torch's kernel
_MIN_MEAN_LENGTH = 16  # of documents for FlashAttention, whose backward pads its fp32 sums by 128 positions for each


def choose_kernel(problem: AttentionInputs) -> AttentionKernel:
    query, documents = problem.query, len(problem.bounds) - 1
    if query.is_cuda:
        return _FlashKernel() if _flash_takes(problem) else TiledKernel()
    if not problem.is_only_causal:
        return TiledKernel()
    return _NativeKernel() if native_is_faster(query, documents * problem.key.shape[1]) else _TorchCpuKernel()


def native_is_faster(query: Tensor, tasks: int) -> bool:
    """Whether our CPU kernel wins. It gives one thread to each of the `tasks`, a kv head of a document."""
    if query.is_cuda or not has_kernel(query) or (query.dtype == torch.bfloat16 and lacks_amx_build()):
        return False
    return _NATIVE_SPEEDUP * tasks >= min(torch.get_num_threads(), query.shape[0] * query.shape[1])


def _flash_takes(problem: AttentionInputs) -> bool:
    query, width = problem.query, problem.query.shape[-1]
    if query.itemsize != 2 or problem.soft_cap or _MIN_MEAN_LENGTH * (len(problem.bounds) - 1) > problem.bounds[-1]:
        return False
    # Most GPUs lack the shared memory for its backward pass at the other widths above 192.
    fits = width % 8 == 0 and (width <= 192 or (224 < width <= 256 and not problem.dropout))
    is_usable = torch.backends.cuda.is_flash_attention_available()
    return fits and is_usable and torch.cuda.get_device_capability(query.device) >= (8, 0)


class _FlashKernel:
    """Torch's FlashAttention for sequences of several lengths, on CUDA."""

    def forward(self, problem: AttentionInputs) -> AttentionOutputs:
        tensors = (to_varlen(each).contiguous() for each in (problem.query, problem.key, problem.value))
        with problem.seeded():
            outputs = aten._flash_attention_forward(*tensors, *self._sizes(problem), False, **self._options(problem))
        return AttentionOutputs(from_varlen(outputs[0], len(problem.query)), *outputs[1:3])

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        tensors = (to_varlen(t).contiguous() for t in (grad, problem.query, problem.key, problem.value, result.out))
        state = result.rng_state, grad.new_empty(0)  # the second is unused on CUDA
        grads = aten._flash_attention_backward(
            *tensors, result.log_sums, *self._sizes(problem), *state, **self._options(problem)
        )
        return tuple(from_varlen(each, len(grad)) for each in grads)

    def _sizes(self, problem: AttentionInputs) -> tuple[Tensor, Tensor, int, int, float, bool]:
        longest = max(problem.lengths)
        return problem.cu_seqlens, problem.cu_seqlens, longest, longest, problem.dropout, True

    def _options(self, problem: AttentionInputs) -> dict[str, float]:
        window = {} if problem.window is None else {"window_size_left": problem.window - 1, "window_size_right": 0}
        return {"scale": problem.scale, **window}


class _NativeKernel:
    """Our CPU kernel. For each query it keeps the top score before scaling, and the inverse of the weights' sum."""

    def forward(self, problem: AttentionInputs) -> AttentionOutputs:
        query = problem.query
        out, normalizers = empty_heads(query), query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
        self._launch(problem, out, normalizers)
        tops, inverse_sums = normalizers.transpose(0, 1).flatten(1, 2).double().unbind(-1)
        return AttentionOutputs(out, tops * problem.scale - inverse_sums.log())

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        log_sums = result.log_sums.unflatten(1, (len(grad), -1)).transpose(0, 1)
        tops = (log_sums / problem.scale).float()
        inverse_sums = (tops.double() * problem.scale - log_sums).exp().float()
        grads = tuple(empty_heads(each) for each in (problem.query, problem.key, problem.value))
        self._launch(problem, result.out, torch.stack([tops, inverse_sums], -1), grad, *grads)
        return grads

    def _launch(self, problem: AttentionInputs, *others: Tensor) -> None:
        query, key = problem.query, problem.key
        dense = [each if each.stride(3) == 1 else each.contiguous() for each in (query, key, problem.value, *others)]
        addresses = [(each.data_ptr(), *(each.itemsize * step for step in each.stride()[:3])) for each in dense]
        starts = (divmod(start, query.shape[2]) for start in problem.bounds)
        spans = [(*start, length) for start, length in zip(starts, problem.lengths, strict=False)]
        launch("attend", query, addresses, spans, query.shape[1], key.shape[1], query.shape[3], problem.scale)


class _TorchCpuKernel:
    """Torch's fused CPU kernel, a document at a time."""

    def forward(self, problem: AttentionInputs) -> AttentionOutputs:
        outs, log_sums = [], []
        for tensors in self._documents(problem, problem.query, problem.key, problem.value):
            out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, True, scale=problem.scale)
            outs.append(to_varlen(out))
            log_sums.append(log_sum[0])
        return AttentionOutputs(from_varlen(torch.cat(outs), len(problem.query)), torch.cat(log_sums, 1))

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        documents = self._documents(problem, grad, problem.query, problem.key, problem.value, result.out)
        log_sums = result.log_sums.float()[None].split(problem.lengths, 2)
        grads = [
            backward(*tensors, log_sum, 0.0, True, scale=problem.scale)
            for tensors, log_sum in zip(documents, log_sums, strict=True)
        ]
        return tuple(from_varlen(torch.cat([*map(to_varlen, parts)]), len(grad)) for parts in zip(*grads, strict=True))

    def _documents(self, problem: AttentionInputs, *tensors: Tensor) -> Iterator[list[Tensor]]:
        for parts in zip(*(to_varlen(each).contiguous().split(problem.lengths) for each in tensors), strict=True):
            yield [from_varlen(part, 1) for part in parts]
