"""Finds out by experiment whether an optimizer treats each element on its own, and so can run on shards."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_STEPS = 8  # some optimizers, like RAdam, change their rule after the first few


def is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this group's update of whole tensors equals its update of the same tensors in two parts."""
    generator = torch.Generator().manual_seed(0)
    # Rows of very different sizes, so that any norm or mean over a tensor differs from that over a part.
    tensors = [
        torch.randn(1 + _STEPS, *shape, generator=generator) * torch.logspace(-1, 1, 6).view(6, *[1] * (len(shape) - 1))
        for shape in ((6, 4), (6,), (6, 3, 2, 2))
    ]
    try:
        whole = _train(optimizer, group, tensors)
        first = _train(optimizer, group, [tensor[:, :2] for tensor in tensors])
        second = _train(optimizer, group, [tensor[:, 2:] for tensor in tensors])
    except Exception:  # an optimizer that cannot be rebuilt or stepped like this has not been shown to be safe
        return False
    return all(
        change.any() and torch.allclose(change, torch.cat(parts), rtol=1e-4, atol=1e-6 * change.abs().max().item())
        for change, *parts in zip(whole, first, second, strict=True)
    )


def _train(optimizer: Optimizer, group: dict[str, Any], tensors: list[Tensor]) -> list[Tensor]:
    """The change of each tensor's first slice, in a new optimizer that takes the other slices as gradients."""
    parameters = [tensor[0].double() for tensor in tensors]
    accepted = inspect.signature(type(optimizer).__init__).parameters
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings |= {key: None for key in ("fused", "capturable") if key in group}  # they may need CUDA
    settings |= {"params": parameters, "lr": 0.1}  # a warm-up may hold the real rate at zero
    twin = type(optimizer)([settings], **{key: value for key, value in optimizer.defaults.items() if key in accepted})
    for step in range(_STEPS):
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.grad = tensor[1 + step].double()
        twin.step()
    return [parameter - tensor[0] for parameter, tensor in zip(parameters, tensors, strict=True)]
