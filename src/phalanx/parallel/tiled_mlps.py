"""Finds the MLPs and the experts of a model's blocks, and runs them in tiles on long sequences.

A layer is tiled only if `why_not_positionwise` finds nothing against it. The fused experts of transformers sort their
tokens, which no shape can show, but their interface promises each token's result from its own row of the arguments.
Routers are left whole, so a balance loss sees what it always does.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.config import Config
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, has_own_forward, wrap_method
from phalanx.model.positionwise import HOOKS, why_not_positionwise
from phalanx.model.precision import cast_layer_inputs
from phalanx.model.tiles import run_in_tiles, tile_size
from phalanx.parallel.context import Cut
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.runtime.torch_private import are_functorch_transforms_active, is_forward_ad_active

Call = Callable[..., Any]
_MLP_NAME = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)


def tile_mlps(
    blocks: Iterable[nn.Module],
    config: Config,
    tensor: TensorParallelModel,
    undo: ExitStack,
    *,
    on_gpu: bool,
    warn: Callable[[str], object],
    current_cut: Callable[[], Cut | None] = lambda: None,
    run: Call = run_in_tiles,
) -> None:
    """Wraps the layers in these blocks. Under expert parallelism, the exchange tiles the experts itself."""
    dense, sparse = (tile_size(config, on_gpu=on_gpu, experts=experts) for experts in (False, True))
    sparse = sparse if config.expert.size == 1 else None
    found = (layer for block in (blocks if dense or sparse else ()) for layer in _layers_in(block))
    layers = {layer: tokens for layer in found if (tokens := sparse if _experts_in(layer) else dense)}
    tiler = _Tiler(layers, tensor, current_cut, warn, run)
    for layer, tokens in layers.items():
        wrapper = partial(tiler.call, layer, tokens)
        in_graph = partial(_in_graph, wrapper, tokens)
        wrap_method(layer, "forward", wrapper, undo, Order.TILE, role="optional", in_graph=in_graph)


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the fused experts, and each module of several matrices that can be called with one argument."""
    for child in module.children():
        if _experts_in(child):
            yield child
        elif not is_hugging_face(child, "BaseTunerLayer") and not isinstance(child, torch.jit.ScriptModule):
            has_matrices = sum(parameter.dim() > 1 for parameter in child.parameters()) > 1
            if has_matrices and _takes_one_argument(child) and not any(map(_experts_in, child.modules())):
                yield child
            yield from _layers_in(child)


def _experts_in(layer: Any) -> nn.Module | None:
    """Returns the experts that a layer is, or that it adapts."""
    base = layer.get_base_layer() if is_hugging_face(layer, "BaseTunerLayer") else layer
    return base if hasattr(base, "is_concatenated") and type(base).__module__.startswith("transformers.") else None


def _is_innermost_mlp(layer: nn.Module) -> bool:
    return bool(_MLP_NAME.search(type(layer).__name__)) and next(_layers_in(layer), None) is None


def _takes_one_argument(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind(None)
    except (TypeError, ValueError):
        return False
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _in_graph(wrapper: Call, size: int, forward: Call) -> Call:
    """Leaves the compiler's graph only for an input that is long enough to be tiled."""
    tiled = torch.compiler.disable(lambda *args: wrapper(forward, *args))

    def call(*args: Any, **kwargs: Any) -> Any:
        is_long = not kwargs and args and isinstance(args[0], Tensor) and args[0].numel() > size * args[0].shape[-1]
        return tiled(*args) if is_long else forward(*args, **kwargs)

    return call


class _Tiler:
    def __init__(
        self,
        layers: Iterable[nn.Module],
        tensor: TensorParallelModel,
        current_cut: Callable[[], Cut | None],
        warn: Callable[[str], object],
        run: Call,
    ) -> None:
        self._tensor, self._warn, self._run_in_tiles = tensor, warn, run
        self._current_cut = current_cut
        splits = tensor.plan.splits
        held = ((m, key, p) for layer in layers for m in layer.modules() for key, p in m._parameters.items())
        self._shapes = {(module, key): splits[p].shape for module, key, p in held if p is not None and p in splits}
        self._verdicts: dict[tuple[nn.Module, bool], tuple[Any, str | None]] = {}  # each with what it rests on
        self._warned: set[str] = set()
        self._in_tile = False

    def call(self, layer: nn.Module, size: int, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(type(each) is Tensor and not each.is_nested and each.dim() > 1 for each in args)
        if kwargs or self._in_tile or not is_plain or len(args) != (3 if _experts_in(layer) else 1):
            return forward(*args, **kwargs)
        x, tensor = args[0], self._tensor
        # Under sequence parallelism all ranks make as many tiles, and together those make a sequence of their own.
        whole = tensor.sequence_length
        if whole is not None and layer not in tensor.plan.parents:
            return forward(*args)
        ranks, sequences = (1, 1) if whole is None else (tensor.plan.size, len(x))
        length = x.shape[:-1].numel() if whole is None else x.shape[-2]
        size = max(size // (ranks * sequences), 1)
        # So do those of a context group, which must need ZeRO-3's all-gathers alike. Some have a token more a sequence.
        cut = self._current_cut()
        batch, more = (cut.batch, cut.lengths[cut.group.rank] - cut.lengths[-1]) if cut else (0, 0)
        shortest = length - batch * more if whole is None else (whole - more) // ranks
        full_tiles = (shortest - 1) // size
        is_transformed = are_functorch_transforms_active() or is_forward_ad_active() or torch.jit.is_tracing()
        if full_tiles < 1 or is_transformed or not self._may_tile(layer, x):
            return forward(*args)
        sizes = [*[size] * full_tiles, length - size * full_tiles]
        if whole is not None:
            wholes = [*[size * ranks] * full_tiles, whole - size * ranks * full_tiles]
            return self._run_in_tiles(layer, lambda number, tile: self._run(forward, wholes[number], tile), args, sizes)
        flat = [each.reshape(*[1] * (each.dim() - 2), length, -1) for each in args]
        output = self._run_in_tiles(layer, lambda _, *tiles: self._run(forward, None, *tiles), flat, sizes)
        return output.view(*x.shape[:-1], -1)

    def _run(self, forward: Call, whole: int | None, *tiles: Tensor) -> Tensor:
        tensor, before = self._tensor, self._tensor.sequence_length
        self._in_tile, tensor.sequence_length = True, whole
        try:
            return forward(*(tile.contiguous() for tile in tiles))
        finally:
            self._in_tile, tensor.sequence_length = False, before

    def _may_tile(self, layer: nn.Module, x: Tensor) -> bool:
        modules = list(layer.modules())
        if not all(isinstance(each._parameters, dict) for each in modules):  # a job's probes are serving the weights
            return False
        key, outline = (layer, layer.training), (x.dim(), *map(_outline, modules))
        homes = {home for each in modules[1:] for home in _homes_of_hooks(each)} - {cast_layer_inputs.__module__}
        if any(home.startswith("phalanx.") for home in homes):  # a check of ours is watching the layers
            return False
        if homes:
            reason: str | None = "a layer inside it has a hook, which would see only parts of the input"
        else:
            if key not in self._verdicts or self._verdicts[key][0] != outline:
                self._verdicts[key] = outline, self._examine(layer, x)
            reason = self._verdicts[key][1]
        name = type(layer).__name__
        if reason and name not in self._warned and (_experts_in(layer) or _is_innermost_mlp(layer)):
            self._warned.add(name)
            self._warn(f"{name} does not run in tiles, so it takes more memory on long sequences: {reason}")
        return reason is None

    def _examine(self, layer: nn.Module, x: Tensor) -> str | None:
        if experts := _experts_in(layer):
            return "other code has replaced its forward" if has_own_forward(experts) else None
        with self._tensor.suspended():
            return why_not_positionwise(layer, x, self._shapes)


def _outline(module: nn.Module) -> Any:
    """Returns what a script may change about a module between calls."""

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.requires_grad
        return value if isinstance(value, int | float | str) else type(value)

    public = {name: describe(value) for name, value in vars(module).items() if not name.startswith("_")}
    return module, has_own_forward(module), public


def _homes_of_hooks(module: nn.Module) -> Iterator[str]:
    """Yields the Python module that defines each hook."""
    return (str(getattr(hook, "__module__", "")) for name in HOOKS for hook in getattr(module, name).values())
