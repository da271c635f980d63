"""Finds out by experiment whether an optimizer needs single elements, whole tensors, or all tensors at once."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from phalanx.optim.own_step import OwnStep, StepTensor, plain_attributes

_STEPS = 8  # some optimizers, like RAdam, change their rule after the first few
_SHAPES = ((144, 130), (6,), (6, 3, 2, 2))  # some factor or quantise only tensors from 128 x 128 up
_SIZES = ((1e-4, 1), (2e-3, 1), (4e-2, 1), (20, 1), (1, 1e4))  # factors on a tensor's weights and on its gradients


@torch.random.fork_rng(devices=[])  # an optimizer may draw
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
    # A bounded ratio of norms, as in LAMB, is a constant wherever whole and parts all lie beyond one bound.
    for weights, grads in _SIZES:
        tensors.append(torch.cat([tensors[2][:1] * weights, tensors[2][1:] * grads]))
    try:
        whole, notes = _train(optimizer, group, tensors)
        first, first_notes = _train(optimizer, group, [tensor[:, :2] for tensor in tensors])
        second, _ = _train(optimizer, group, [tensor[:, 2:] for tensor in tensors])
    except Exception:  # an optimizer that cannot be rebuilt or stepped like this has not been shown to be safe
        return False
    return notes == first_notes and all(
        _is_same_change(change, torch.cat(parts)) for change, *parts in zip(whole, first, second, strict=True)
    )


@torch.random.fork_rng(devices=[])
def is_per_tensor(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this group's update of several tensors equals the updates of optimizers that each see only one."""
    generator = torch.Generator().manual_seed(0)
    dims = sorted({parameter.dim() for parameter in group["params"]}) or [2]  # some optimizers take only matrices
    shapes = [[first, *range(5, 1, -1), *[2] * dim][:dim] for dim in dims for first in (7, 3)]
    tensors = [
        torch.randn(1 + _STEPS, *shape, generator=generator) + 2 * torch.randn(shape, generator=generator)
        for shape in shapes
    ]
    tensors[0][-2] *= 1e6  # a gradient that any limit on the global norm would clip
    try:
        together, notes = _train_in_calls(optimizer, group, tensors, calls=1)
        apart = [_train_in_calls(optimizer, group, [tensor], calls=3) for tensor in tensors]
    except Exception:
        return False
    return all(
        notes == its_notes and _is_same_change(change, alone)
        for change, ([alone], its_notes) in zip(together, apart, strict=True)
    )


def first_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """The state that the optimizer's constructor gives a parameter."""
    return _shadow_copy(optimizer, group, [parameter]).state[parameter]


def _shadow_copy(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> Optimizer:
    accepted = inspect.signature(type(optimizer).__init__).parameters
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings |= {key: None for key in ("fused", "capturable") if key in group}  # they may need CUDA
    settings |= {"params": parameters, "lr": 0.1}  # a warm-up may hold the real learning rate at zero
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    try:
        shadow = type(optimizer)([dict(settings)], **arguments)
    except (TypeError, AssertionError):  # its constructor takes other arguments, or only certain keys in a group
        shadow = object.__new__(type(optimizer))
        Optimizer.__init__(shadow, [settings], dict(optimizer.defaults))
    vars(shadow).update(plain_attributes(optimizer))
    return shadow


def _train(optimizer: Optimizer, group: dict[str, Any], tensors: list[Tensor]) -> tuple[list[Tensor], str]:
    """Trains each tensor's first slice with the other slices as gradients, in a new optimizer.

    Returns the changes, and what the optimizer holds afterwards: sums over all elements are often kept there.
    """
    parameters = [tensor[0].double() for tensor in tensors]
    shadow = _shadow_copy(optimizer, group, parameters)
    for step in range(_STEPS):
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.grad = tensor[1 + step].double()
        shadow.step()
    changes = [parameter - tensor[0] for parameter, tensor in zip(parameters, tensors, strict=True)]
    return changes, _notes(shadow)


@torch.no_grad()
def _train_in_calls(
    optimizer: Optimizer, group: dict[str, Any], tensors: list[Tensor], *, calls: int
) -> tuple[list[Tensor], str]:
    """Like `_train`, but as an owner would: in fp32, and in `calls` of which only the middle one has the tensors."""
    weights = [tensor[0].clone() for tensor in tensors]
    shadow = _shadow_copy(optimizer, group, weights)
    stepped = [StepTensor(0, weight, shadow.state.pop(weight, {})) for weight in weights]
    for number in range(_STEPS):
        for weight, tensor in zip(weights, tensors, strict=True):
            weight.grad = tensor[1 + number].clone()
        with OwnStep(shadow) as step:
            for call in range(calls):
                step(stepped if call == calls // 2 else [])
    return [weight - tensor[0] for weight, tensor in zip(weights, tensors, strict=True)], _notes(shadow)


def _notes(shadow: Optimizer) -> str:
    """Returns what an optimizer holds that belongs to no parameter."""
    shared = {key: value for key, value in shadow.state.items() if not isinstance(key, Tensor)}
    return repr([{**shadow.param_groups[0], "params": None}, plain_attributes(shadow), shared])


def _is_same_change(change: Tensor, other: Tensor) -> bool:
    return bool(change.any()) and torch.allclose(change, other, rtol=1e-4, atol=1e-6 * change.abs().max().item())
