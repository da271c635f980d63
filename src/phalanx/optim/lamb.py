"""LAMB (You et al., 2020): Adam's step, scaled for each tensor by the ratio of the weight's norm to the step's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Lamb(Optimizer):
    """It has the arguments and the arithmetic of DeepSpeed's, which corrects the bias in the learning rate."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        """`max_coeff` and `min_coeff` bound the ratio."""
        if not 0 <= min_coeff <= max_coeff:
            raise ValueError(f"min_coeff should be from 0 to max_coeff, and they are {min_coeff} and {max_coeff}")
        of_adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, {**of_adam, **options, "max_coeff": max_coeff, "min_coeff": min_coeff})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, (first, second), eps = self.state[weight], group["betas"], group["eps"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        mean, square = state["exp_avg"].lerp_(grad, 1 - first), state["exp_avg_sq"].lerp_(grad * grad, 1 - second)
        root = (square + eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        step = (mean / root).add_(weight, alpha=group["weight_decay"])
        size, step_size = weight.norm(), step.norm()
        bounded = (size / step_size).clamp(group["min_coeff"], group["max_coeff"])
        ratio = torch.where((size != 0) & (step_size != 0), bounded, 1)
        correction = math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
        weight.sub_(step.mul_(ratio), alpha=group["lr"] * (correction if group["bias_correction"] else 1))
