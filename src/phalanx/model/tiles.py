"""Runs a function of independent positions a tile at a time, and again in backward, so only a tile's activations exist.

A weight's gradient is summed over the tiles in fp32, and reaches autograd once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.config import Config
from phalanx.errors import ConfigError
from phalanx.model.kept_outputs import keeping_nothing
from phalanx.record import recorder
from phalanx.runtime.device import random_state, set_random_state

TileFunction = Callable[..., Tensor]  # takes the tile's number, and its part of each input
# Each tile adds to the whole weight gradient, which on a GPU takes as long as the matmuls of some 300 tokens.
GPU_TILE, CPU_TILE = 8192, 2048
_EXPERTS_FACTOR = 4  # an expert sees only some of a tile's tokens


def tile_size(config: Config, *, on_gpu: bool, experts: bool = False) -> int | None:
    """Returns the tokens of a tile, or None for no tiles. `auto` tiles only where matmuls are recomputed anyway."""
    if config.mlp_tile_size != "auto":
        return config.mlp_tile_size
    if not config.activation_checkpointing or (config.activation_checkpointing == "keep_matmuls" and not experts):
        return None
    return (GPU_TILE if on_gpu else CPU_TILE) * (_EXPERTS_FACTOR if experts else 1)


def require_tileable(config: Config) -> None:
    """A pipeline looks into the blocks that it does not recompute, and could not replay their tiles."""
    if isinstance(config.mlp_tile_size, int) and config.pipeline.size > 1 and not config.activation_checkpointing:
        raise ConfigError("mlp_tile_size: under a pipeline, MLPs run in tiles only with activation_checkpointing")


def run_in_tiles(module: nn.Module, function: TileFunction, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Cuts the inputs into `sizes` along their last dimension but one. `function` reads the weights of `module`."""
    places: dict[Tensor, list[tuple[dict[str, Any], str]]] = {}
    for each in module.modules() if torch.is_grad_enabled() else ():
        for key, parameter in each._parameters.items():
            if parameter is not None and parameter.requires_grad:
                places.setdefault(parameter, []).append((each._parameters, key))
    tensors = [*inputs, *(parameter.view_as(parameter) for parameter in places)]  # ZeRO-3 all-gathers them here
    tiling = _Tiling(function, sizes, len(inputs), list(places.values()), _switches_of(module))
    return _Tiled.apply(tiling, _Saved.apply(*tensors), *tensors)


def _switches_of(module: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Returns what a script may change before the backward pass, such as the mode or the adapters that are on."""
    attributes = ((vars(each), key, value) for each in module.modules() for key, value in vars(each).items())
    return [each for each in attributes if isinstance(each[2], int | float | str) or each[1] == "_active_adapter"]


@dataclass(frozen=True)
class _Tiling:
    function: TileFunction
    sizes: Sequence[int]
    inputs: int  # how many of the tensors are cut; the rest are weights
    places: list[list[tuple[dict[str, Any], str]]]  # where the modules hold each weight
    switches: list[tuple[dict[str, Any], str, Any]]  # as the forward pass found them

    def cutters(self) -> Iterator[Callable[[Tensor], Tensor]]:
        for start, size in zip(accumulate(self.sizes, initial=0), self.sizes, strict=False):
            recorder.progress()
            yield lambda tensor, start=start, size=size: tensor.narrow(-2, start, size)  # type: ignore[misc]

    @contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as undo:
            for weight, places in zip(weights, self.places, strict=True):
                for table, key in places:
                    undo.callback(table.__setitem__, key, table[key])
                    table[key] = weight
            for table, key, value in self.switches:
                if table.get(key, value) is not value:
                    undo.callback(table.__setitem__, key, table[key])
                    table[key] = value
            yield


class _Saved(torch.autograd.Function):
    """Saves the tensors before the tiles run. A block's recomputation ends there if nothing later is saved."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, saved: Tensor, *tensors: Tensor) -> Tensor:
        ctx.tiling, ctx.saved, ctx.setting = tiling, saved.grad_fn, _Setting(tensors[0].device)
        output = None
        with keeping_nothing(), tiling.using(tensors[tiling.inputs :]):
            for number, cut in enumerate(tiling.cutters()):
                tile = tiling.function(number, *map(cut, tensors[: tiling.inputs]))
                if output is None:
                    output = tile.new_empty(*tile.shape[:-2], tensors[0].shape[-2], tile.shape[-1])
                cut(output).copy_(tile)
                del tile
        assert output is not None
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tiling, tensors, is_recorded = ctx.tiling, ctx.saved.saved_tensors, torch.is_grad_enabled()
        wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        # A gradient that will be differentiated again must stay attached to the tensors that it came from.
        if not is_recorded:
            tensors = [each.detach().requires_grad_(index in wanted) for index, each in enumerate(tensors)]
        totals: list[Tensor | None] = [None] * len(tensors)
        with ctx.setting.same_random_numbers():
            for number, cut in enumerate(tiling.cutters()):
                with torch.enable_grad():
                    own = [cut(each) if i < tiling.inputs else each.view_as(each) for i, each in enumerate(tensors)]
                    with ctx.setting.autocast(), tiling.using(own[tiling.inputs :]):
                        tile = tiling.function(number, *own[: tiling.inputs])
                if not tile.requires_grad:
                    continue
                found = torch.autograd.grad(
                    tile, [own[index] for index in wanted], cut(grads[0]), create_graph=is_recorded, allow_unused=True
                )
                for index, grad in zip(wanted, found, strict=True):
                    if grad is not None:
                        is_cut = index < tiling.inputs
                        if (total := totals[index]) is None:
                            dtype = grad.dtype if is_cut else torch.promote_types(grad.dtype, torch.float32)
                            total = totals[index] = grad.new_zeros(tensors[index].shape, dtype=dtype)
                        (cut(total) if is_cut else total).add_(grad)
                del tile, found, grad
        return None, None, *totals  # autograd casts each to its tensor's type


class _Setting:
    """The random number generators and autocast, as the forward pass found them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, (torch.get_rng_state(), random_state(device))
        is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        self._dtype = torch.get_autocast_dtype(device.type) if is_on else None

    @contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.set_rng_state(self._states[0])
            set_random_state(self._device, self._states[1])
            yield

    def autocast(self) -> Any:
        return ExitStack() if self._dtype is None else torch.autocast(self._device.type, self._dtype)
