"""Copies of a tree of modules that hold other tensors, or no adapters.

A library's own code can run on such a copy, with whole values or with none, while the model stays sharded.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from phalanx.model.huggingface import is_hugging_face


def shadow_copy(module: nn.Module, value: Callable[[Tensor], Tensor]) -> Any:
    """Copies a tree of modules, with each parameter and buffer replaced by its `value`. Ties are kept."""

    @cache
    def replaced(tensor: Tensor) -> Tensor:
        return nn.Parameter(value(tensor), False) if isinstance(tensor, nn.Parameter) else value(tensor)

    return _filled(module, replaced)


def _filled(module: nn.Module, replaced: Callable[[Tensor], Tensor]) -> nn.Module:
    shell = _shell(module, lambda child: _filled(child, replaced))
    for tensors in (shell._parameters, shell._buffers):
        tensors.update({name: replaced(tensor) for name, tensor in tensors.items() if tensor is not None})
    return shell


def has_adapters(model: nn.Module) -> bool:
    return any(is_hugging_face(module, "PeftModel", "BaseTunerLayer") for module in model.modules())


class Unwrapped:
    """The model as it was before peft wrapped it, with the model's own tensors.

    With `trained`, a module that peft has copied for training stands in for its original.
    """

    def __init__(self, model: nn.Module, *, trained: bool = False) -> None:
        self._trained = trained
        self.layers: dict[nn.Module, Any] = {}  # the adapter layer that was around each module
        self.model: Any = self._unwrap(model) if has_adapters(model) else model

    def _unwrap(self, module: Any) -> nn.Module:
        if is_hugging_face(module, "PeftModel"):
            return self._unwrap(module.get_base_model())
        if is_hugging_face(module, "ModulesToSaveWrapper"):
            active = [name for name in module.active_adapters if self._trained and name in module.modules_to_save]
            return self._unwrap(module.modules_to_save[active[0]] if active else module.original_module)
        if is_hugging_face(module, "TrainableTokensWrapper"):
            return self._unwrap(module.token_adapter)
        if is_hugging_face(module, "BaseTunerLayer"):
            self.layers[inner := self._unwrap(module.get_base_layer())] = module
            return inner
        return _shell(module, self._unwrap)


def _shell(module: nn.Module, child: Callable[[nn.Module], nn.Module]) -> Any:
    shell = object.__new__(type(module))
    vars(shell).update({k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()})
    vars(shell).pop("forward", None)  # it would be bound to the original
    shell._state_dict_pre_hooks.clear()  # ZeRO-3's refusal
    shell._modules.update({name: child(inner) for name, inner in module._modules.items() if inner is not None})
    return shell
