"""Runs a pair's prompt through each MLP once, although both of its documents have it.

A causal model gives both copies of a prompt the same hidden states. An MLP works on each token by itself and has most
of a block's FLOPs, so it gets only the distinct tokens, and its outputs are copied out again. It skips padding too.
Attention and all other layers see the batch as it is. The loss is the same function of the weights, so the gradients
are the same too.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from phalanx.finetune.tasks.interface import ReadFp32
from phalanx.finetune.tasks.sft.probes import close, probing
from phalanx.model.blocks import find_blocks
from phalanx.model.fusion.attention.host_mirror import mirrored, to_cpu
from phalanx.model.huggingface import inside_token_wrapper
from phalanx.model.patching import Order, wrap_method
from phalanx.runtime.device import upload
from phalanx.runtime.torch_private import DisableTorchFunction

# An input of the shape of `input_ids`: how many tokens back an equal one lies, or 0. It stays within dimension 0.
OFFSETS = "copy_offsets"
_KEYWORD = "distinct_tokens"
_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")
_ROUNDING = 32  # of the number of distinct tokens, since matmul libraries plan for each shape


@dataclass(frozen=True, eq=False)
class _DistinctTokens:
    """It holds no tensors, since a pipeline would wait for the GPU to compare those among a block's arguments."""

    shape: tuple[int, int]  # the batch's sequences and their width
    indices: np.ndarray  # into the flattened batch
    inverse: np.ndarray  # each token's place among the distinct ones


def share_prompts(model: nn.Module, undo: ExitStack) -> bool:
    """Makes the MLPs obey `OFFSETS`, which the model then takes. Returns whether it has any."""
    sharing = _Sharing()
    wrap_method(model, "forward", sharing.read, undo, Order.ENTRY)
    mlps = {block: [mlp for name, mlp in block.named_children() if name in _MLP_NAMES] for block in find_blocks(model)}
    for block in (block for block in mlps if mlps[block]):
        # A recomputed block runs outside the model's call, so the indices are saved with its inputs.
        wrap_method(block, "forward", sharing.give, undo, Order.ENTRY)
        wrap_method(block, "forward", sharing.take, undo, Order.AROUND_COMPILE)
        for mlp in mlps[block]:
            wrap_method(mlp, "forward", sharing.run, undo, Order.AROUND_COMPILE)
    return any(mlps.values())


def can_share_prompts(model: Any, length: int, read_fp32: ReadFp32) -> bool:
    """Finds out by experiment whether sharing leaves the model's output as it is."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    if length < 4 or "dynamic" in rope or "longrope" in rope:  # a prompt's states then depend on its answer's length
        return False
    table, size = inside_token_wrapper(model.get_input_embeddings()).weight, min(length // 2, 6)
    prompt, chosen, rejected = (torch.arange(3 * size) * 7 + len(table) // 3).remainder(len(table)).view(3, size)
    ids = upload(torch.stack([torch.cat([prompt, chosen]), torch.cat([prompt, rejected])]), table.device)
    offsets = torch.zeros(ids.shape, dtype=torch.long)
    offsets[1, :size] = 2 * size
    with probing(model, read_fp32), ExitStack() as undo:
        plain = model(input_ids=ids, use_cache=False)
        if isinstance(getattr(plain, "aux_loss", None), Tensor):  # a router's loss counts every token
            return False
        if not share_prompts(model, undo):
            return False
        try:
            return close(plain.logits, model(input_ids=ids, use_cache=False, **{OFFSETS: offsets}).logits)
        except (ValueError, IndexError, TypeError, AttributeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False  # the block needs more of its MLP than an output for each token


class _Sharing:
    """The wrappers, and the distinct tokens of the call that is running."""

    def __init__(self) -> None:
        self._tokens: _DistinctTokens | None = None

    def read(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        offsets = kwargs.pop(OFFSETS, None)
        tokens = None if offsets is None else _find_distinct(to_cpu(mirrored(offsets)))
        return self.take(forward, *args, **kwargs, **{_KEYWORD: tokens})

    def give(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs, **{_KEYWORD: self._tokens})

    def take(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._tokens = self._tokens, kwargs.pop(_KEYWORD)
        try:
            return forward(*args, **kwargs)
        finally:
            self._tokens = outer

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tokens = self._tokens
        if tokens is None or kwargs or len(args) != 1 or args[0].shape[:-1] != tokens.shape:
            return forward(*args, **kwargs)
        indices, inverse = _on_device(tokens, args[0].device)
        output = forward(args[0].flatten(0, 1).index_select(0, indices)[None])
        hidden, *rest = output if isinstance(output, tuple) else (output,)
        hidden = hidden.flatten(0, -2).index_select(0, inverse).unflatten(0, tokens.shape)
        return (hidden, *rest) if isinstance(output, tuple) else hidden


def _find_distinct(offsets: Tensor) -> _DistinctTokens | None:
    back = np.array(offsets.flatten().tolist(), np.int64)
    if not back.any():
        return None
    indices = np.flatnonzero(back == 0)
    inverse = ((back == 0).cumsum() - 1)[np.arange(len(back)) - back]
    shape = offsets.shape[:-1].numel(), offsets.shape[-1]
    return _DistinctTokens(shape, np.pad(indices, (0, -len(indices) % _ROUNDING)), inverse)


@lru_cache(maxsize=16)  # for the micro-batches that a pipeline has in flight
def _on_device(tokens: _DistinctTokens, device: torch.device) -> tuple[Tensor, Tensor]:
    with DisableTorchFunction():  # each pipeline stage makes its own, so there is nothing to replay
        return upload(torch.from_numpy(tokens.indices), device), upload(torch.from_numpy(tokens.inverse), device)
