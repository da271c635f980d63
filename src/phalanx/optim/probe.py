"""Finds out by experiment whether an optimizer is element-wise, so that its state can be sharded."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_STEPS = 8  # some optimizers, like RAdam, change their rule after the first few
_SHAPES = ((144, 130), (6,), (6, 3, 2, 2))  # some factor or quantise only tensors from 128 x 128 up


def is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this group's update of whole tensors equals its update of the same tensors in two parts."""
    generator = torch.Generator().manual_seed(0)
    # Rows of very different sizes, so that any norm or mean over a tensor differs from that over a part.
    # Gradients share a direction, since an optimizer that tunes its own learning rate keeps still on noise.
    tensors = [
        (torch.randn(1 + _STEPS, *shape, generator=generator) + 2 * torch.randn(shape, generator=generator))
        * torch.logspace(-1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        for shape in _SHAPES
    ]
    try:
        whole, notes = _train(optimizer, group, tensors)
        first, first_notes = _train(optimizer, group, [tensor[:, :2] for tensor in tensors])
        second, _ = _train(optimizer, group, [tensor[:, 2:] for tensor in tensors])
    except Exception:  # an optimizer that cannot be rebuilt or stepped like this has not been shown to be safe
        return False
    return notes == first_notes and all(
        change.any() and torch.allclose(change, torch.cat(parts), rtol=1e-4, atol=1e-6 * change.abs().max().item())
        for change, *parts in zip(whole, first, second, strict=True)
    )


def first_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """The state that the optimizer's constructor gives a parameter."""
    return _shadow_copy(optimizer, group, [parameter]).state[parameter]


def _shadow_copy(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Optimizer:
    accepted = inspect.signature(type(optimizer).__init__).parameters
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings |= {key: None for key in ("fused", "capturable") if key in group}  # they may need CUDA
    settings |= {"params": parameters, "lr": 0.1}  # a warm-up may hold the real learning rate at zero
    return type(optimizer)([settings], **{key: value for key, value in optimizer.defaults.items() if key in accepted})


def _train(optimizer: Optimizer, group: dict[str, Any], tensors: list[Tensor]) -> tuple[list[Tensor], str]:
    """Trains each tensor's first slice with the other slices as gradients, in a new optimizer.

    Returns the changes, and what the group holds afterwards: sums over all elements are often kept there.
    """
    parameters = [tensor[0].double() for tensor in tensors]
    shadow = _shadow_copy(optimizer, group, parameters)
    for step in range(_STEPS):
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.grad = tensor[1 + step].double()
        shadow.step()
    changes = [parameter - tensor[0] for parameter, tensor in zip(parameters, tensors, strict=True)]
    return changes, repr({**shadow.param_groups[0], "params": None})
