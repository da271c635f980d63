"""Lightning's precision plugin for the engine, which casts the weights and scales the loss by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from phalanx.config import Config
from phalanx.errors import ConfigError
from phalanx.integrations.lightning.settings import refuse_clipping_by_value

_OURS = {"32-true": None, "bf16-mixed": "bf16", "bf16-true": "bf16", "16-mixed": "fp16", "16-true": "fp16"}
_LOSSES = frozenset(["cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"])


class EnginePrecision(Precision):
    def __init__(self, chosen: Precision, config: Config, open_batch: Callable[[Any], Any]) -> None:
        """`chosen` is the Trainer's own plugin. `open_batch` gets each batch before any hook does."""
        super().__init__()
        if type(chosen) not in (Precision, MixedPrecision, HalfPrecision):
            raise ConfigError(
                f"the Trainer's {type(chosen).__name__} is not supported; use precision 32, bf16-mixed or 16-mixed"
            )
        ours = _OURS[chosen.precision]
        if ours and "precision" in config.model_fields_set and config.precision not in (ours, "auto"):
            raise ConfigError(
                f"Trainer(precision={chosen.precision!r}) conflicts with precision: {config.precision}; set one"
            )
        self.precision, self.engine_precision = chosen.precision, ours or config.precision
        self.max_norm: float | None = None  # as `configure_gradient_clipping` set it for this step
        self._open_batch = open_batch

    def convert_input(self, data: Any) -> Any:
        return self._open_batch(data)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.max_norm = float(clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        refuse_clipping_by_value()

    def before_update(self, module: Any, optimizer: Optimizer) -> None:
        """Runs the hooks that precede an optimizer step, of which the last sets `max_norm`."""
        self.max_norm = None
        self._after_closure(module, optimizer)


class LossesInFp32(TorchFunctionMode):
    """Computes torch's losses in fp32, as autocast does. A module that is written for it does not cast its logits."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _LOSSES or name.endswith("_loss"):
            args = list(map(_widened, args))
            kwargs = {key: _widened(value) for key, value in (kwargs or {}).items()}  # such as class weights
        return function(*args, **(kwargs or {}))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value
