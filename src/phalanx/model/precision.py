"""Chooses each parameter's compute dtype. Buffers are never cast, so the model must still work with fp32 ones."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, jit, nn

from phalanx.model.batch import map_leaves
from phalanx.model.huggingface import is_hugging_face
from phalanx.runtime.torch_private import ConvBase, NormBase

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_ONE_DTYPE_LAYERS = (nn.Linear, ConvBase, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
# What peft adds to the name of a parameter that it wraps.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def compute_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    dtypes = {p: dtype if p.is_floating_point() else p.dtype for p in model.parameters()}
    if dtype != torch.float32:
        for part in _transformers_models(model):
            dtypes |= dict.fromkeys(_kept_in_fp32(part, dtype), torch.float32)
    for module in model.modules():
        # Torch's kernels want a norm's weights in the dtype of its running statistics.
        if isinstance(module, NormBase) and module.running_mean is not None:
            dtypes |= dict.fromkeys(module.parameters(recurse=False), module.running_mean.dtype)
        # So does a spectral norm, of either kind, with its singular vectors.
        if isinstance(module, _ONE_DTYPE_LAYERS):
            for name, buffer in module.named_buffers():
                if name.endswith(("weight_u", "._u")):
                    dtypes |= dict.fromkeys(module.parameters(), buffer.dtype)
    return dtypes


def _transformers_models(module: nn.Module) -> Iterator[Any]:
    """Yields the outermost transformers models, whose settings also cover those inside them."""
    if is_hugging_face(module, "PreTrainedModel"):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _kept_in_fp32(model: Any, dtype: torch.dtype) -> Iterator[nn.Parameter]:
    """Yields the parameters that `from_pretrained(dtype=dtype)` leaves in fp32."""
    globs = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        globs += model._keep_in_fp32_modules or ()
    patterns = [re.compile(glob.replace("*", ".*")) for glob in globs]
    built_in_fp32 = _built_in_fp32(model, dtype)
    for wrapped_name, parameter in model.named_parameters(remove_duplicate=False):
        name = _WRAPPERS.sub("", wrapped_name)
        if parameter.is_floating_point() and (name in built_in_fp32 or any(p.search(name) for p in patterns)):
            yield parameter


def _built_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Names the parameters whose constructor asks for fp32, as many routers do, from a copy on the meta device."""
    classes: Iterator[Any] = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    if (architecture := next(classes, None)) is None:  # a script's own constructor may have side effects
        return set()
    try:
        config = copy.deepcopy(model.config)
        configs = [config]
        for each in configs:
            each.dtype = dtype
            configs += filter(None, (getattr(each, key, None) for key in each.sub_configs))
        with torch.random.fork_rng([]), torch.device("meta"):
            empty = architecture._from_config(config, dtype=dtype)
    except Exception:  # it cannot be built from its config alone, so `from_pretrained` did not make it
        return set()
    return {name for name, parameter in empty.named_parameters() if parameter.dtype == torch.float32}


def cast_layer_inputs(model: nn.Module, dtype: torch.dtype, undo: ExitStack) -> set[nn.Module]:
    """Makes layers cast their inputs, which an fp32 input or buffer may have widened. Returns those layers."""
    if dtype == torch.float32 or is_hugging_face(model, "PreTrainedModel", "PeftModel"):  # those cast by themselves
        return set()
    layers: set[nn.Module] = {
        module for module in model.modules() if isinstance(module, (*_ONE_DTYPE_LAYERS, nn.RMSNorm, jit.ScriptModule))
    }
    for layer in layers:
        # A ScriptModule refuses this method, yet runs such a hook when Python calls it.
        undo.callback(nn.Module.register_forward_pre_hook(layer, _cast_arguments, with_kwargs=True).remove)
    return layers


def _cast_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    weight = next(module.parameters(), None)
    if weight is None:
        return None
    dtype = weight.dtype
    casts: dict[int, Tensor] = {}  # MultiheadAttention checks whether its query `is` its key

    def cast(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dtype == dtype or not leaf.is_floating_point():
            return leaf
        if id(leaf) not in casts:
            casts[id(leaf)] = leaf.to(dtype)
        return casts[id(leaf)]

    return map_leaves(cast, (args, kwargs))
