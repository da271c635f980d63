"""Values that no file holds, made by the libraries' own code: transformers' initialisation, and a new LoRA adapter."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.shadow_copies import shadow_copy
from phalanx.errors import UsageError
from phalanx.model.huggingface import is_hugging_face

Init = Callable[[nn.Module], object]


def completed(init: Init, model: nn.Module) -> Init:
    """Extends a Hugging Face model's `_init_weights` to the models inside it and to adapters. Others stay as given."""
    owner = getattr(init, "__self__", None)
    if is_hugging_face(owner, "PreTrainedModel") and getattr(init, "__name__", "") == "_init_weights":
        return NewWeights(model, owner).initialise
    return init


class NewWeights:
    """Its methods are for `Module.apply`. Build it while the model is still on the meta device."""

    def __init__(self, model: nn.Module, outermost: Any = None) -> None:
        self._owners: dict[nn.Module, Any] = {}  # the nearest Hugging Face model around each module of the base model
        self._adapters: dict[nn.Module, dict[str, Any]] = {}  # the configs of each LoRA layer's empty adapters
        self._survey(model, outermost, {})

    def initialise(self, module: nn.Module) -> None:
        if owner := self._owners.get(module):
            owner._init_weights(module)
        self._start_adapters(module)

    def rebuild(self, module: nn.Module, computed: Collection[Tensor]) -> None:
        """Sets the adapters, and the tensors in `computed`, which do not depend on the seed."""
        tensors = [*module.parameters(), *module.buffers()]
        if (owner := self._owners.get(module)) and any(tensor in computed for tensor in tensors):
            from transformers.initialization import guard_torch_init_functions

            with ExitStack() as undo, guard_torch_init_functions(), torch.random.fork_rng(devices=[]):
                for tensor in tensors:
                    if tensor not in computed and "_is_hf_initialized" not in vars(tensor):
                        vars(tensor)["_is_hf_initialized"] = True  # transformers passes over these
                        undo.callback(vars(tensor).pop, "_is_hf_initialized")
                owner._init_weights(module)
        self._start_adapters(module)

    def _survey(self, module: Any, owner: Any, configs: dict[str, Any]) -> None:
        owner = module if is_hugging_face(module, "PreTrainedModel") else owner
        configs = vars(module).get("peft_config", configs)
        if is_hugging_face(module, "BaseTunerLayer"):
            if is_hugging_face(module, "LoraLayer"):
                firsts = {name: layer.weight for name, layer in module.lora_A.items()} | dict(module.lora_embedding_A)
                self._adapters[module] = {name: configs[name] for name, first in firsts.items() if first.is_meta}
            self._survey(module.base_layer, owner, configs)
            return
        self._owners[module] = owner
        for child in module.children():
            self._survey(child, owner, configs)

    def _start_adapters(self, layer: Any) -> None:
        """Draws the random numbers that `get_peft_model` draws, in its order."""
        for name, config in self._adapters.get(layer, {}).items():
            _require_plain_start(layer, name, config)
            if name in layer.lora_A:
                layer.lora_A[name].reset_parameters()
                layer.lora_B[name].reset_parameters()
            else:
                layer.lora_embedding_A[name].normal_()
                layer.lora_embedding_B[name].normal_()
            layer.reset_lora_parameters(name, config.init_lora_weights)
            if config.use_dora:
                whole = shadow_copy(layer, lambda tensor: tensor.detach())
                whole.lora_variant[name].init(whole, adapter_name=name, config=config)
                layer.lora_magnitude_vector[name].weight.copy_(whole.lora_magnitude_vector[name].weight)


def _require_plain_start(layer: Any, name: str, config: Any) -> None:
    if config.init_lora_weights not in (True, False, "gaussian"):
        what = f"init_lora_weights={config.init_lora_weights!r}"
    elif name in layer.lora_variant and not config.use_dora:
        what = type(layer.lora_variant[name]).__name__
    elif config.layer_replication:
        what = "layer_replication"
    elif getattr(config, "ensure_weight_tying", False) and getattr(config, "target_modules_to_tie", None):
        what = "ensure_weight_tying"
    else:
        return
    raise UsageError(f"an adapter with {what} cannot start on the meta device; build it on a loaded model")
