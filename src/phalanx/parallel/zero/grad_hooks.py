"""Runs a script's gradient hooks, which see a scaled part of the step's gradient, before its reduction.

A linear hook gives the result of one process on such parts, and any other hook is found out. The hook of a split
parameter is shown the gradient of the whole.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import TensorSplit
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass

Hook = Callable[[Tensor], Tensor | None]
Join = Callable[[nn.Parameter, Tensor], Tensor]  # all-gathers a tensor of the parameter's local shape


class GradientHooks:
    def __init__(self, splits: Mapping[nn.Parameter, TensorSplit]) -> None:
        self._splits = splits
        self._is_linear: dict[int, bool] = {}  # by the id of a hook's handle
        self.nonlinear: str | None = None  # a parameter whose nonlinear hook has run in this step

    @contextmanager
    def wrapped(self, names: Mapping[nn.Parameter, tuple[str, ...]], join: Join) -> Iterator[None]:
        """Wraps the hooks for one backward pass. Each keeps its key, so that its handle can still remove it."""
        with DisableTorchFunctionSubclass():
            hooked = [(parameter, hooks) for parameter in names if (hooks := parameter._backward_hooks)]
        replaced = [(parameter, hooks, key, hook) for parameter, hooks in hooked for key, hook in hooks.items()]
        for parameter, hooks, key, hook in replaced:
            hooks[key] = partial(self._checked, hook, key, names[parameter][0])
            if split := self._splits.get(parameter):
                hooks[key] = partial(_on_whole, hooks[key], split, partial(join, parameter))
        try:
            yield
        finally:
            for _, hooks, key, hook in replaced:
                if key in hooks:
                    hooks[key] = hook

    def apply(self, parameter: nn.Parameter, names: tuple[str, ...], join: Join, grad: Tensor) -> Tensor:
        """Runs a parameter's hooks on a gradient that does not come through autograd."""
        with self.wrapped({parameter: names}, join), DisableTorchFunctionSubclass():
            for hook in list((parameter._backward_hooks or {}).values()):
                grad = grad if (result := hook(grad)) is None else result
        return grad

    def _checked(self, hook: Hook, key: int, name: str, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(grad)  # type: ignore[arg-type]
        version, result = grad._version, hook(grad)
        only_observes = (result is None or result is grad) and grad._version == version
        if not (only_observes or grad.is_sparse):
            if key not in self._is_linear:
                self._is_linear[key] = _is_linear(hook, grad)
            if not self._is_linear[key]:
                self.nonlinear = name
        return result


def _is_linear(hook: Hook, like: Tensor) -> bool:
    """Tries the hook on zeros, and on values so large that any clipping acts."""

    def apply(values: Tensor) -> Tensor:
        result = hook(grad := values.to(like.dtype, copy=True))
        return (grad if result is None else result).float()

    generator = torch.Generator().manual_seed(0)
    size = 2.0**8 if like.dtype == torch.float16 else 2.0**24
    first, second = (size * torch.randn(like.shape, generator=generator).to(like.device) for _ in range(2))
    together, apart = apply(4 * first + second), 4 * apply(first) + apply(second)
    tolerance = 1e-4 if like.itemsize >= 4 else 5e-2
    return not apply(torch.zeros_like(first)).any() and bool((together - apart).norm() <= tolerance * apart.norm())


def _on_whole(hook: Hook, split: TensorSplit, join: Callable[[Tensor], Tensor], grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    whole = join(grad.detach().to_dense().contiguous())
    result = hook(whole)
    ours = split.cut(whole if result is None else result)  # a hook may also write in place
    return ours.to_sparse(grad.sparse_dim()) if grad.is_sparse else ours
