"""Random weights in place of a model's own, and arithmetic that repeats, for an experiment on the model's code.

Every rank makes the same weights by itself, however the real ones are sharded, and no zero among them hides a layer.
Large weights are overlapping views of a few buffers, so all of them together take about the memory of one matrix.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.kv_cache import cache_off
from phalanx.model.tensor_calls import name_of
from phalanx.runtime.torch_private import BatchNormBase, function_mode_stack, pop_mode_temporarily

_LARGE = 2**20  # elements
_STEP = 64  # elements between overlapping rows or matrices, which keeps them aligned
_OFFSETS = 4096  # how many different weights of one shape a buffer gives
_DISTINCT_ROWS = 251  # of a large linear layer, which are computed. The other outputs repeat them.
_PROBABILITY = re.compile("drop|jitter|noise")  # in the name of a module's attribute
_DRAWS = frozenset({"rand", "randn", "rand_like", "randn_like", "uniform_", "normal_", "bernoulli", "bernoulli_"})


@contextmanager
def stand_in_weights(
    model: nn.Module, shapes: Mapping[Tensor, torch.Size], device: torch.device, dtype: torch.dtype, seed: int
) -> Iterator[None]:
    """`shapes` has the whole shape of each parameter that the engine has split."""
    slots = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None and parameter.is_floating_point()
    ]
    maker = _WeightMaker(device, dtype, seed)
    layouts = [_layout(module, name, shapes.get(parameter, parameter.shape)) for module, name, parameter in slots]
    with ExitStack() as undo:
        for (module, name, parameter), weight in zip(slots, maker.make(layouts), strict=True):
            undo.callback(module._parameters.__setitem__, name, parameter)
            module._parameters[name] = nn.Parameter(weight, requires_grad=False)
        yield


_Layout = tuple[torch.Size, tuple[int, ...], tuple[float, float]]  # shape, strides, and the mean and spread


def _layout(module: nn.Module, name: str, shape: torch.Size) -> _Layout:
    strides = list(torch.empty(shape, device="meta").stride())
    if shape.numel() > _LARGE:
        overlapping = 1 if isinstance(module, nn.Linear | nn.Embedding) else len(shape) - 2
        strides[:overlapping] = [min(stride, _STEP) for stride in strides[:overlapping]]
    if "bias" in name:
        return shape, tuple(strides), (0.0, 0.25)
    if sum(size > 1 for size in shape) < 2:  # a gain, which may have to be positive
        return shape, tuple(strides), (0.75, 0.125)
    width = 1 if isinstance(module, nn.Embedding) else max(shape[-2:])
    return shape, tuple(strides), (0.0, 2.0 ** -round(math.log2(max(width, 1)) / 2))


class _WeightMaker:
    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self._generator, self._device, self._dtype = torch.Generator().manual_seed(seed), device, dtype

    def make(self, layouts: Sequence[_Layout]) -> list[Tensor]:
        extents: dict[tuple[float, float], int] = {}
        for shape, strides, moments in layouts:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            extents[moments] = max(extent, extents.get(moments, 0))
        slack = _STEP * min(len(layouts), _OFFSETS)
        buffers = {moments: self._buffer(extent + slack, *moments) for moments, extent in extents.items()}
        return [
            buffers[moments].as_strided(shape, strides, number % _OFFSETS * _STEP)
            for number, (shape, strides, moments) in enumerate(layouts)
        ]

    def _buffer(self, size: int, mean: float, spread: float) -> Tensor:
        values = torch.randn(min(size, _LARGE + 1), generator=self._generator, device="cpu") * spread + mean
        return values.to(self._device, self._dtype).repeat(-(-size // len(values)))


@contextmanager
def repeatable(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turns off gradients, dropout, caches, autocast, TF32, batch statistics and the caller's function modes."""
    with ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for _ in function_mode_stack():
            undo.enter_context(pop_mode_temporarily())
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv) if device.type == "cuda" else ():  # type: ignore[attr-defined]
            change(backend, "fp32_precision", "ieee")
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if type(value) is float and _PROBABILITY.search(name):
                    change(module, name, 0.0)
            if is_hugging_face(module, "PreTrainedModel"):
                undo.enter_context(cache_off([module.config]))
            if isinstance(module, nn.Dropout):
                change(module, "p", 0.0)
            if isinstance(module, BatchNormBase):  # it has its own way to see all ranks' tokens
                change(module, "training", False)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield


class StandInArithmetic(TorchFunctionMode):
    """Makes random numbers constant, and large linear layers cheap."""

    def __init__(self, *, fixes_choices: bool) -> None:
        """With `fixes_choices`, `topk` takes the first entries, since among many tokens rounding would flip a tie."""
        super().__init__()
        self._fixes_choices = fixes_choices
        self.has_rounded = False  # whether any hidden states had fewer than 32 bits

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name.startswith("dropout") and args:
            return args[0]
        if name == "topk" and self._fixes_choices and args and args[0].is_floating_point():
            return _first_k(*args, **kwargs)
        if function is functional.linear and len(args) > 1 and 0 < args[1].stride(0) == _STEP < args[1].shape[-1]:
            result = _repeated_linear(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if type(result) is Tensor and result.is_floating_point():
            self.has_rounded |= result.dim() > 2 and result.itemsize < 4
        return result.fill_(1 if "bernoulli" in name else 0.5) if name in _DRAWS else result


def _repeated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    distinct = functional.linear(x, weight[:_DISTINCT_ROWS].contiguous())
    output = distinct[..., torch.arange(len(weight), device=weight.device) % _DISTINCT_ROWS]
    return output if bias is None else output.add_(bias)


def _first_k(scores: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    """Returns the first entries that are not masked."""
    is_masked = scores <= torch.finfo(scores.dtype).min / 2
    indices = is_masked.to(torch.uint8).argsort(dim=dim, stable=True).narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((scores.gather(dim, indices), indices))
