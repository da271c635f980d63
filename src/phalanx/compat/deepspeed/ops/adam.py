"""DeepSpeed's two Adams. Each returns torch's Adam or AdamW, which the engine runs on its own fused kernel."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Adam, AdamW

from phalanx.errors import UsageError

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


def FusedAdam(
    params: Iterable[Any],
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
) -> Adam:
    if not bias_correction:
        raise UsageError("bias_correction=False is not supported; remove it, and warm the learning rate up instead")
    first, second = map(float, betas)
    return (AdamW if adam_w_mode else Adam)(params, lr, (first, second), eps, weight_decay, amsgrad)


def DeepSpeedCPUAdam(
    model_params: Iterable[Any],
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adamw_mode: bool = True,
    fp32_optimizer_states: bool = True,
) -> Adam:
    """The config's `offload_optimizer` decides where it runs."""
    if not fp32_optimizer_states:
        raise UsageError("fp32_optimizer_states=False is not supported here; set bf16.bf16_optimizer_states instead")
    return FusedAdam(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
