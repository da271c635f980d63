"""Chooses the weights to store quantized: the frozen ones that transformers would give to bitsandbytes, and experts."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from phalanx.errors import ConfigError
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.quantization.codec import BlockCodec
from phalanx.model.quantization.formats import BITSANDBYTES_KINDS, bitsandbytes_functions

_NF4_BLOCK = 64


def plan_codecs(
    model: nn.Module, quantize: str, stored: Mapping[nn.Parameter, BlockCodec]
) -> dict[nn.Parameter, BlockCodec]:
    """Returns the codec of each frozen parameter that is kept quantized. `stored` are those that come quantized.

    `quantize: nf4` leaves 4-bit weights as they come, since quantizing them again would only add error.
    """
    codecs = {parameter: codec for parameter, codec in stored.items() if not parameter.requires_grad}
    if quantize == "nf4":
        for parameter, is_transposed in quantizable_matrices(model):
            if not parameter.requires_grad and (parameter not in codecs or codecs[parameter].kind == "fp8"):
                shape = tuple(parameter.shape)
                codecs[parameter] = BlockCodec("nf4", shape, _NF4_BLOCK, nested=True, transposed=is_transposed)
        if not codecs:
            raise ConfigError(
                "quantize: nf4 stores frozen linear layers and experts in 4 bits, and this model has none; add a "
                "LoRA adapter or freeze layers first, or set quantize: none"
            )
    if any(codec.kind in BITSANDBYTES_KINDS for codec in codecs.values()):
        bitsandbytes_functions()
    return {parameter: codecs[parameter] for parameter in model.parameters() if parameter in codecs}


def quantizable_matrices(model: nn.Module) -> Iterator[tuple[nn.Parameter, bool]]:
    """Yields each weight that NF4 suits, and whether it is stored as [inputs, outputs]."""
    modules = {module: name for name, module in _base_modules(base_of(model), "")}
    holders = Counter(parameter for module in modules for parameter in module.parameters(recurse=False))
    spared = {parameter for module in modules for parameter in _kept_wide(module)}
    for module in modules:
        for key, parameter in module.named_parameters(recurse=False):
            if (
                holders[parameter] > 1
                or parameter in spared
                or not (parameter.is_floating_point() and parameter.numel())
            ):
                continue
            if key == "weight" and (type(module) is nn.Linear or is_hugging_face(module, "Conv1D")):
                yield parameter, not isinstance(module, nn.Linear)
            elif _holds_experts(module, modules[module], parameter) and "bias" not in key:
                yield parameter, False


def _holds_experts(module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    if is_hugging_face(module, "DbrxExpertGLU"):  # which stacks its experts' rows
        return True
    return parameter.dim() == 3 and "expert" in f"{type(module).__name__} {name.rpartition('.')[2]}".lower()


def _kept_wide(model: Any) -> Iterator[nn.Parameter]:
    """Yields what transformers does not quantize: the head, the last weight, and layers that must stay in fp32."""
    if not is_hugging_face(model, "PreTrainedModel"):
        return
    modules = list(_base_modules(model, ""))
    if (head := model.get_output_embeddings()) is not None:
        yield from head.parameters()
    if model.base_model is not model:  # or else it may be a part of a model, whose last weight is like any other
        yield from [parameter for _, module in modules for parameter in module.parameters(recurse=False)][-1:]
    for key in model._keep_in_fp32_modules or ():
        for name, module in modules:
            if name.endswith(key) or re.match(rf"(?:{key})(\.|$)", name):
                yield from module.parameters(recurse=False)


def _base_modules(module: Any, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules under the names that they had before peft wrapped them, and none of an adapter's."""
    if is_hugging_face(module, "BaseTunerLayer"):
        yield from _base_modules(module.base_layer, name)
    elif is_hugging_face(module, "AuxiliaryTrainingWrapper"):
        yield from _base_modules(module.original_module, name)
    else:
        yield name, module
        for key, child in module.named_children():
            yield from _base_modules(child, f"{name}.{key}".lstrip("."))
