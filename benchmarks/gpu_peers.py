"""The peers of the GPU benchmarks at their best: compiled blocks, varlen attention, a chunked loss and fused AdamW.

They share no code with Phalanx's collator, attention or loss, so agreeing with them also checks those.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from gpu_contenders import Contender
from gpu_workloads import Workload
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from phalanx.finetune.config import ENGINE_DEFAULTS
from phalanx.finetune.data.packing import PackedSequence

_LOSS_CHUNKS = 4
_IGNORED = -100  # the default of cross_entropy
# torch 2.11 groups query heads without being asked, and has no such argument.
_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
MicroBatch = tuple[dict[str, Tensor], int]  # the tensors, and the length of the longest document


def _varlen_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]. transformers builds no mask for it."""
    ends, longest = kwargs["cu_seq_lens_q"], kwargs["max_length_q"]
    heads = [tensor[0].transpose(0, 1).to(torch.bfloat16) for tensor in (query, key, value)]
    options = {"scale": kwargs["scaling"], "window_size": (-1, 0), **_GQA}
    return varlen_attn(*heads, ends, ends, longest, longest, **options)[None], None


AttentionInterface.register("peer_varlen", _varlen_attention)


def _flatten(rows: list[PackedSequence]) -> MicroBatch:
    """All documents in one sequence, without padding."""
    documents = [document.ids for row in rows for document in row]
    lengths = [len(ids) for ids in documents]
    arrays = {
        "ids": np.concatenate(documents),
        "positions": np.concatenate([np.arange(length) for length in lengths]),
        "labels": np.concatenate([np.append(ids[1:], _IGNORED) for ids in documents]),
        "ends": np.cumsum([0, *lengths], dtype=np.int32),
    }
    return {name: torch.from_numpy(array).pin_memory() for name, array in arrays.items()}, max(lengths)


def _chunk_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(nn.functional.linear(hidden, weight).float(), labels, reduction="sum")


def _compile(block: nn.Module) -> None:
    """Compiles it as one graph, inside FSDP2's hooks.

    Dynamo keeps graphs and dynamic shapes by code object, so this wrapper keeps them apart from Phalanx's.
    """
    forward = block.forward
    block.forward = torch.compile(lambda *args, **kwargs: forward(*args, **kwargs), fullgraph=True)


class _SummedLoss(nn.Module):
    """The language model with its loss, so that the head's weight is all-gathered while the loss needs it."""

    def __init__(self, workload: Workload, *, compiles: bool = True) -> None:
        super().__init__()
        model = workload.build_model("peer_varlen")
        base = model.get_base_model() if workload.lora else model
        self.decoder, self.head = base.model, base.lm_head
        self._chunk_loss = torch.compile(_chunk_loss, fullgraph=True) if compiles else _chunk_loss
        for block in self.decoder.layers if compiles else ():
            _compile(block)

    def forward(self, longest: int, ids: Tensor, positions: Tensor, labels: Tensor, ends: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(ends, 0)
        output = self.decoder(ids[None], position_ids=positions[None], cu_seq_lens_q=ends, max_length_q=longest)
        chunks = zip(output.last_hidden_state[0].chunk(_LOSS_CHUNKS), labels.chunk(_LOSS_CHUNKS), strict=True)
        return sum(self._chunk_loss(hidden, self.head.weight, targets) for hidden, targets in chunks)


def _loop(model: nn.Module, workload: Workload, around: Callable[[bool], AbstractContextManager[Any]]) -> Contender:
    """`around(is_last)` encloses each micro-batch's forward. The host waits for the GPU only at the end of a step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, size = torch.optim.AdamW(trained, lr=workload.lr, fused=True), workload.micro_batch_size

    def collate(rows: list[PackedSequence]) -> tuple[list[MicroBatch], int]:
        count = torch.tensor(sum(len(document) - 1 for row in rows for document in row))
        dist.all_reduce(count)
        return [_flatten(rows[start : start + size]) for start in range(0, len(rows), size)], int(count)

    def step(micro_batches: list[MicroBatch], count: int) -> tuple[float, float]:
        total = torch.zeros((), device="cuda")
        for number, (tensors, longest) in enumerate(micro_batches, 1):
            with around(number == len(micro_batches)):
                loss = model(longest, **{name: tensor.cuda(non_blocking=True) for name, tensor in tensors.items()})
            (loss * (dist.get_world_size() / count)).backward()  # the ranks' gradients are averaged
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(trained, ENGINE_DEFAULTS["clip_grad_norm"])
        optimizer.step()
        dist.all_reduce(total)
        result = total.item() / count, norm.item()
        optimizer.zero_grad()  # after the wait, since FSDP2's gradients return to another stream than the optimizer's
        return result

    return Contender(collate, step)


def fsdp2(workload: Workload, *, reshards: bool = False, offloads: bool = False, compiles: bool = True) -> Contender:
    """Unless it `reshards`, it all-gathers and reduce-scatters once a step, and holds whole weights and gradients."""
    model: Any = _SummedLoss(workload, compiles=compiles)
    options: dict[str, Any] = {
        "mesh": dist.init_device_mesh("cuda", (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "offload_policy": CPUOffloadPolicy() if offloads else OffloadPolicy(),
    }
    for block in model.decoder.layers:
        fully_shard(block, reshard_after_forward=reshards, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # backward needs the head at once

    def around(is_last: bool) -> AbstractContextManager[None]:
        model.set_is_last_backward(is_last)
        model.set_requires_gradient_sync(is_last or reshards)
        model.set_reshard_after_backward(is_last or reshards)
        return nullcontext()

    return _loop(model, workload, around)


def plain(workload: Workload) -> Contender:
    """Autocast on one GPU, and DistributedDataParallel on several."""
    model: Any = _SummedLoss(workload)
    if is_parallel := dist.get_world_size() > 1:
        torch._dynamo.config.optimize_ddp = False  # it would split each block's graph at every bucket
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    @contextmanager
    def around(is_last: bool) -> Iterator[None]:
        with torch.autocast("cuda", torch.bfloat16), model.no_sync() if is_parallel and not is_last else nullcontext():
            yield

    return _loop(model, workload, around)
