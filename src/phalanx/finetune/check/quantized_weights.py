"""What a check expects of quantized weights. It asks transformers and bitsandbytes, and none of the engine's code."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_TOLERANCE = 1e-3  # of a weight's norm: the mean of its scales is rounded differently on other threads and devices


def is_quantized(config: Any) -> bool:
    return bool(getattr(config, "quantization_config", None))


def load_widened(model_class: Any, folder: Any, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Calls `from_pretrained` for a model and its loading report, with any quantized weights widened to fp32."""
    if is_quantized(config):
        config, options = copy.deepcopy(config), options | {"device_map": {"": "cpu"}}
        if config.quantization_config.get("quant_method") in ("fp8", "mxfp4"):
            config.quantization_config["dequantize"] = True
    model, loading = model_class.from_pretrained(folder, config=config, output_loading_info=True, **options)
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Linear4bit":
            model.set_submodule(name, _widened(layer))
    if getattr(model, "is_loaded_in_4bit", False):
        model.is_loaded_in_4bit = False
        model.hf_quantizer.remove_quantization_config(model)
        model.float()  # whatever `dtype` says, the other weights of 4-bit files come in the files' type
    return model, loading


def is_nf4_of(found: Tensor, original: Tensor) -> bool:
    """Whether `found` holds what bitsandbytes makes of `original`, in either orientation of a matrix."""
    from bitsandbytes import functional

    def is_close(found: Tensor, original: Tensor) -> bool:
        packed = functional.quantize_4bit(original.flatten().contiguous(), quant_type="nf4", compress_statistics=True)
        return bool((functional.dequantize_4bit(*packed) - found.flatten()).norm() <= _TOLERANCE * original.norm())

    return original.dim() > 1 and (is_close(found, original.detach()) or is_close(found.mT, original.detach().mT))


def _widened(layer: Any) -> nn.Module:
    from bitsandbytes import functional

    layer.weight.quant_state.dtype = torch.float32
    weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    is_linear = layer.source_cls is nn.Linear  # or else GPT-2's Conv1D
    with torch.device("meta"):
        plain = nn.Linear(layer.in_features, layer.out_features) if is_linear else layer.source_cls(*weight.shape)
    plain.weight = nn.Parameter(weight if is_linear else weight.T.contiguous())
    plain.bias = None if layer.bias is None else nn.Parameter(layer.bias.data.float())
    return plain
