"""The load-balancing loss of a mixture of experts, without the padding.

transformers leaves padding out only if the model gets an attention mask, and a mask would join packed documents. So the
model's own function is called again, with one.
"""

import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.model.huggingface import base_of


class RouterLoss:
    def __init__(self, model: Any) -> None:
        self._model = base_of(model)
        self.weight: float = self._setting("router_aux_loss_coef", "aux_loss_coef") or 0.0

    def __call__(self, output: Any, lengths: Tensor | None, width: int) -> Tensor | None:
        """Returns the unweighted loss, if the model has one. The sequences have `lengths`, padded to `width`."""
        if not isinstance(padded := getattr(output, "aux_loss", None), Tensor):
            return None
        if lengths is None:
            return padded.float()
        function = getattr(sys.modules[type(self._model).__module__], "load_balancing_loss_func", None)
        names = inspect.signature(function).parameters if function else ()
        experts, top_k = self._setting("num_experts", "num_local_experts"), self._setting("num_experts_per_tok")
        if not (function and "attention_mask" in names and experts and top_k):
            raise ConfigError(
                f"model: the router loss of {type(self._model).__name__} would count padding; set "
                "output_router_logits to false in its config.json, or train it with phalanx.Engine"
            )
        mask = (torch.arange(width, device=lengths.device) < lengths[:, None]).long()
        known = {"num_experts": experts, "num_keys": math.isqrt(experts), "top_k": top_k, "attention_mask": mask}
        return function(output.router_logits, **{name: known[name] for name in names if name in known}).float()

    def _setting(self, *names: str) -> Any:
        owners = (self._model, self._model.config.get_text_config())
        return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)
