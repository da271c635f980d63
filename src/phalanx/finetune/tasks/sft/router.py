"""The load-balancing loss of a mixture of experts, without the padding.

transformers leaves padding out only if the model gets an attention mask, and a mask would join packed documents. So the
model's own call of its loss function is held back, and the job's loss makes it, with a mask.
"""

import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.model.huggingface import base_of
from phalanx.model.patching import Order, wrap_method
from phalanx.model.router_loss import RouterFunctions


class RouterLoss:
    def __init__(self, model: Any) -> None:
        self._model, self._functions = base_of(model), RouterFunctions(model)
        self.weight: float = self._setting("router_aux_loss_coef", "aux_loss_coef") or 0.0

    def install(self, undo: ExitStack) -> None:
        """Makes the model's own `aux_loss` zero, until `undo` closes."""
        if self._functions.are_switched_on:
            wrap_method(self._model, "forward", self._hold_back, undo, Order.ENTRY)

    def __call__(self, output: Any, lengths: Tensor | None, width: int) -> Tensor | None:
        """Returns the unweighted loss, if the model has one. The sequences have `lengths`, padded to `width`."""
        if not isinstance(getattr(output, "aux_loss", None), Tensor):
            return None
        return self.of_logits(output.router_logits, None if lengths is None else token_mask(lengths, width))

    def of_logits(self, logits: tuple[Tensor, ...], mask: Tensor | None) -> Tensor:
        function = getattr(sys.modules[type(self._model).__module__], "load_balancing_loss_func", None)
        names = inspect.signature(function).parameters if function else ()
        experts, top_k = self._setting("num_experts", "num_local_experts"), self._setting("num_experts_per_tok")
        if not (function and "attention_mask" in names and experts and top_k):
            raise ConfigError(
                f"model: the router loss of {type(self._model).__name__} would count padding; set "
                "output_router_logits to false in its config.json, or train it with phalanx.Engine"
            )
        known = {"num_experts": experts, "num_keys": math.isqrt(experts), "top_k": top_k, "attention_mask": mask}
        return function(logits, **{name: known[name] for name in names if name in known}).float()

    def _hold_back(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._functions.held_back():
            return forward(*args, **kwargs)

    def _setting(self, *names: str) -> Any:
        owners = (self._model, self._model.config.get_text_config())
        return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)


def token_mask(lengths: Tensor, width: int) -> Tensor:
    return (torch.arange(width, device=lengths.device) < lengths.reshape(-1, 1)).long()
