"""Lets the engine hold a model that was loaded in 4 bits, with bitsandbytes' `Linear4bit` layers.

While the engine is open, each such layer is the plain one that transformers replaced, and its weight is a quantized
parameter like any other. The objects stay the same, and change back when the engine closes.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import UsageError
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.quantization import BlockCodec
from phalanx.runtime.device import HOST
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass, swap_tensor_impl


class FourBitLayers:
    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.codecs: dict[nn.Parameter, BlockCodec] = {}
        # Each weight's packed form on the CPU. The engine takes it, and leaves None until it gives it back.
        self.packed: dict[nn.Parameter, Tensor | None] = {}
        modules = model.named_modules() if isinstance(model, nn.Module) else ()  # the engine refuses anything else
        layers: dict[str, Any] = {name: module for name, module in modules if _is_four_bit(module)}
        for name, layer in layers.items():
            if getattr(layer.weight, "quant_state", None) is None or layer.weight.is_meta:
                raise UsageError(f"{name or 'the model'} is a Linear4bit with no quantized weight; move it to a device")
        for adapter in model.modules() if layers else ():
            is_lora = is_hugging_face(adapter, "LoraLayer") and is_hugging_face(adapter, "Linear4bit")
            if is_lora and _is_four_bit(base := adapter.get_base_layer()):  # type: ignore[operator]
                from peft.tuners.lora import Linear

                was_conv1d = _plain_class(base) is not nn.Linear
                _recast(adapter, Linear, undo, fan_in_fan_out=was_conv1d, is_target_conv_1d_layer=was_conv1d)
        for layer in layers.values():
            layer.state_dict()  # this undoes the order of the bytes that inference on some CPUs has left
            plain = _plain_class(layer)
            if layer.weight not in self.codecs:
                self._take(layer.weight, undo, transposed=plain is not nn.Linear)
            sizes = {} if plain is nn.Linear else {"nf": layer.out_features, "nx": layer.in_features}
            _recast(layer, plain, undo, **sizes)

    def _take(self, weight: Any, undo: ExitStack, *, transposed: bool) -> None:
        state, device = weight.quant_state, weight.device
        shape = tuple(reversed(state.shape)) if transposed else tuple(state.shape)
        codec = BlockCodec(state.quant_type, shape, state.blocksize, nested=state.nested, transposed=transposed)
        fields = {"codes": weight.data.view(-1).view(torch.uint8), **_scales(state)}
        self.codecs[weight], self.packed[weight] = codec, codec.pack(fields).to(HOST)
        undo.callback(self._give_back, weight, type(weight), torch.empty_like(weight.data, device="meta"), device)
        _become(weight, torch.full((), torch.nan, dtype=state.dtype, device=device).expand(shape), nn.Parameter)

    def _give_back(self, weight: Any, own_class: type, like: Tensor, device: torch.device) -> None:
        if (packed := self.packed.pop(weight)) is None:  # the engine has closed after an error, and gathered nothing
            return
        fields = self.codecs[weight].fields(packed)
        for name, tensor in _scales(weight.quant_state).items():
            tensor.copy_(fields[name].view(tensor.shape))
        codes = fields["codes"].view(-1)[: like.nbytes].view(like.dtype).view(like.shape)
        _become(weight, codes.to(device, copy=True), own_class)


def _is_four_bit(module: nn.Module) -> bool:
    return any(c.__name__ == "Linear4bit" and c.__module__.startswith("bitsandbytes.") for c in type(module).__mro__)


def _plain_class(layer: Any) -> type:
    """Returns `nn.Linear`, or transformers' `Conv1D` if the layer has replaced one."""
    source = getattr(layer, "source_cls", nn.Linear)
    return nn.Linear if issubclass(source, nn.Linear) else source


def _scales(state: Any) -> dict[str, Tensor]:
    if not state.nested:
        return {"scales": state.absmax}
    inner = state.state2
    return {"scales": state.absmax, "group_scales": inner.absmax, "table": inner.code, "offset": state.offset}


def _recast(module: nn.Module, new_class: type, undo: ExitStack, **attributes: Any) -> None:
    own = vars(module)
    undo.callback(own.update, {key: own[key] for key in attributes if key in own})
    for key in attributes:
        undo.callback(own.pop, key)
    undo.callback(object.__setattr__, module, "__class__", type(module))
    own.update(attributes)
    module.__class__ = new_class


def _become(weight: nn.Parameter, values: Tensor, new_class: type) -> None:
    with DisableTorchFunctionSubclass():
        swap_tensor_impl(weight, nn.Parameter(values, requires_grad=False))
        weight.__class__ = new_class
