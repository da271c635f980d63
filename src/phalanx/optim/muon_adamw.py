"""Muon for a model's hidden matrices and AdamW for its other parameters, as the groups of one optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.runtime.torch_private import muon_learning_rate, newton_schulz


class MuonWithAdamW(torch.optim.Optimizer):
    """A group with `use_muon` follows `torch.optim.Muon`, and any other follows `torch.optim.AdamW`.

    Each takes its defaults from that class, except that Muon's update is scaled to the size of AdamW's, so that one
    learning rate suits both. A 3-D tensor in a Muon group is a stack of matrices, such as fused experts.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "use_muon": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        sample = [torch.zeros(1, 1)]
        if param_group.get("use_muon"):
            defaults = torch.optim.Muon(sample, adjust_lr_fn="match_rms_adamw").defaults
        else:
            defaults = torch.optim.AdamW(sample).defaults
        super().add_param_group({**defaults, **self.defaults, **param_group})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates whole parameters. An engine leaves none for it, since it applies both rules to shards."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                (_muon_step if group["use_muon"] else _adamw_step)(parameter, self.state[parameter], group)
        return loss


def muon_direction(momentum: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
    """Moves the momentum in place, and returns what is to be orthogonalised, in bf16. It is element-wise."""
    momentum.lerp_(grad, 1 - group["momentum"])
    return (grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum).to(torch.bfloat16, copy=True)


def orthogonalise(direction: Tensor, group: dict[str, Any]) -> Tensor:
    """Runs torch's Newton-Schulz iteration on each whole matrix of `direction`, in place."""
    for matrix in direction.view(-1, *direction.shape[-2:]) if direction.numel() else ():
        matrix.copy_(newton_schulz(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"]))
    return direction


def apply_muon(weight: Tensor, update: Tensor, whole_shape: tuple[int, ...], group: dict[str, Any]) -> None:
    """Decays any part of a weight, and subtracts the same part of its orthogonalised update."""
    lr = float(group["lr"])
    adjusted = muon_learning_rate(lr, group["adjust_lr_fn"], torch.Size(whole_shape[-2:]))
    weight.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-adjusted)


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Returns the trained weights of linear layers, LoRA's factors among them, and of fused experts.

    It leaves out the embeddings, the output head and whatever adapts them. It also leaves out LoRA's factors on fused
    experts, each of which holds the rows of all experts in one matrix.
    """
    ends = [getattr(model, name, lambda: None)() for name in ("get_input_embeddings", "get_output_embeddings")]
    ends += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    others = {parameter for end in ends if end is not None for parameter in end.parameters()}
    found: set[nn.Parameter] = set()
    for module in model.modules():
        kind, own = type(module).__name__, list(module.parameters(recurse=False))
        if isinstance(module, nn.Linear) or kind == "Conv1D":  # GPT-2's linear layer
            found.update(parameter for parameter in own if parameter.dim() == 2)
        elif "Experts" in kind:
            found.update(parameter for parameter in own if parameter.dim() == 3)
        elif kind == "ParamWrapper" and getattr(module, "num_experts", 1) > 1:
            factors = (module.get_submodule(name) for name in ("lora_A", "lora_B"))
            others.update(parameter for factor in factors for parameter in factor.parameters())
    return {parameter for parameter in found - others if parameter.requires_grad}


def _muon_step(parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    assert parameter.grad is not None
    if not state:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    direction = muon_direction(state["momentum_buffer"], parameter.grad, group).contiguous()
    apply_muon(parameter, orthogonalise(direction, group), parameter.shape, group)


def _adamw_step(parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    inner = torch.optim.AdamW([{**group, "params": [parameter]}])
    inner.state[parameter] = state
    inner.step()
