"""Chooses each parameter's compute type. Buffers are never cast, so the model must still work with fp32 ones."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from phalanx.batch import map_leaves
from phalanx.huggingface import is_hugging_face

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_SAME_TYPE_LAYERS = (nn.Linear, _ConvNd, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def compute_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    dtypes = {p: dtype if p.is_floating_point() else p.dtype for p in model.parameters()}
    for module in model.modules():
        # Torch's kernels want a norm's weights in the type of its running statistics.
        if isinstance(module, _NormBase) and module.running_mean is not None:
            dtypes |= dict.fromkeys(module.parameters(recurse=False), module.running_mean.dtype)
        # So does a spectral norm, of either kind, with its singular vectors.
        for name, buffer in module.named_buffers() if isinstance(module, _SAME_TYPE_LAYERS) else ():
            if name.endswith(("weight_u", "._u")):
                dtypes |= dict.fromkeys(module.parameters(), buffer.dtype)
    return dtypes


def cast_layer_inputs(model: nn.Module, dtype: torch.dtype, undo: ExitStack) -> None:
    """Adding an fp32 buffer, such as a table of positions, widens an activation that the next layer would refuse."""
    if dtype == torch.float32 or is_hugging_face(model, "PreTrainedModel", "PeftModel"):  # those cast by themselves
        return
    for module in model.modules():
        if isinstance(module, _SAME_TYPE_LAYERS):
            undo.callback(module.register_forward_pre_hook(_cast_arguments, with_kwargs=True).remove)


def _cast_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    weight = next(module.parameters(), None)
    if weight is None:
        return None
    dtype = weight.dtype
    done: dict[int, Tensor] = {}  # attention asks whether its query is its key

    def cast(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dtype == dtype or not leaf.is_floating_point():
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = leaf.to(dtype)
        return done[id(leaf)]

    return map_leaves(cast, (args, kwargs))
