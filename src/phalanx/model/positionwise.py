"""Shows that a module treats each position on its own, by following every operation of a copy on the meta device.

The input's leading sizes are large primes, so a tensor's shape tells which of its dimensions hold positions. They must
stay in front and in their order, and only operations that are known to leave them apart may touch them. Whatever is not
recognised counts as mixing.
"""

import copy
import math
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from phalanx.errors import first_line
from phalanx.model.patching import has_own_forward
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    TorchDispatchMode,
    disable_dispatch_modes,
    tree_leaves,
    tree_map_only,
)

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TRIALS = ((1009, 1013, 1019), (1021, 1031, 1033))  # sizes of the leading dimensions
_ELEMENTWISE = frozenset(
    """_to_copy alias clone contiguous copy_ detach empty_like ones_like zeros_like full_like bernoulli_ native_dropout
    gelu gelu_ silu silu_ mish mish_ hardswish hardtanh leaky_relu elu softplus glu""".split()  # noqa: SIM905
)
_RESHAPES = frozenset(["view", "_unsafe_view", "expand", "unsqueeze", "squeeze"])  # the elements keep their order
_ALONG = frozenset(  # they work along the dimension that their argument `dim` names
    """split split_with_sizes slice select unbind cat stack sum mean var var_mean amax linalg_vector_norm _softmax
    glu""".split()  # noqa: SIM905
)
_FIRST_OPERAND = {"mm": 0, "addmm": 1, "native_layer_norm": 0, "_fused_rms_norm": 0}  # the rest must be weights


class _MixingError(Exception):
    pass


def why_not_positionwise(
    module: nn.Module, x: Tensor, shapes: Mapping[tuple[nn.Module, str], Sequence[int]]
) -> str | None:
    """Returns what keeps a module from being run on parts of an input like `x`, or None if nothing does.

    `shapes` has the whole shapes of split parameters. The copy has no hooks or wrappers, and takes any side effects.
    """
    dtype, width, leading = x.dtype, x.shape[-1], x.dim() - 1
    if not 1 <= leading <= len(_TRIALS[0]):
        return f"its input has {x.dim()} dimensions"
    stand_ins: dict[int, Any] = {id(each.config): each.config for each in module.modules() if hasattr(each, "config")}
    stand_ins |= {id(getattr(each, name)): OrderedDict() for each in module.modules() for name in HOOKS}
    described = [
        (tensor, shapes.get((each, key), tensor.shape), tensor.dtype)
        for each in module.modules()
        for key, tensor in (*each._parameters.items(), *each._buffers.items())
        if tensor is not None
    ]
    with _isolated():
        for tensor, shape, own in described:
            stand_ins[id(tensor)] = torch.empty(shape, dtype=dtype if own.is_floating_point else own, device="meta")
        try:
            twin = copy.deepcopy(module, stand_ins)
            for each, copied in zip(module.modules(), twin.modules(), strict=True):
                if not has_own_forward(each):  # in a compiled block, it is a closure that would call the original
                    vars(copied).pop("forward", None)
            first, second = (_trace(twin, sizes[:leading], width, dtype) for sizes in _TRIALS)
        except _MixingError as error:
            return str(error)
        except Exception as error:  # whatever the module's own code raises
            return f"it does not run on shapes alone: {first_line(error)}"
    return None if first == second else "what it computes depends on the number of positions"


@contextmanager
def _isolated() -> Iterator[None]:
    """Hides the trial from whatever watches the real call."""
    with (
        DisableTorchFunction(),
        disable_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        saved_tensors_hooks(lambda saved: saved.shape, torch.empty),  # the graph holds no tensor, and is never run
    ):
        yield


def _trace(module: nn.Module, sizes: tuple[int, ...], width: int, dtype: torch.dtype) -> list[Any]:
    x = torch.empty(*sizes, width, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point).clone()
    before, version = _state(module), x._version
    with _Tracer(x, sizes) as tracer:
        output = module.forward(x)
    if x._version != version:
        raise _MixingError("it changes its input in place")
    if _state(module) != before:
        raise _MixingError("it keeps something from one call to the next")
    if type(output) is not Tensor or output.shape[:-1] != sizes or not tracer.has_positions(output):
        raise _MixingError("it does not return one tensor with a vector for each position")
    del x, output
    if tracer.has_leaked():
        raise _MixingError("it keeps something from one call to the next")
    return tracer.calls


def _state(module: nn.Module) -> list[Any]:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        return value if isinstance(value, int | float | str) else id(value)

    return [outline(leaf) for each in module.modules() for leaf in tree_leaves(vars(each))]


class _Tracer(TorchDispatchMode):
    def __init__(self, x: Tensor, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self._sizes, self._derived = sizes, {id(x): x}
        self.calls: list[Any] = []  # without shapes, so that any other use of the length shows

    def has_positions(self, value: Any) -> bool:
        return id(value) in self._derived

    def has_leaked(self) -> bool:
        """Lets go of all that was computed from the input, and returns whether other code still holds any."""
        references = [weakref.ref(each) for each in self._derived.values()]
        self._derived.clear()
        return any(reference() is not None for reference in references)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if any(isinstance(each, Tensor) and each.requires_grad and not each.is_meta for each in tree_leaves(args)):
            raise _MixingError("it trains a tensor that is not among its parameters")
        result = func(*args, **kwargs)
        inputs = [each for each in tree_leaves((args, kwargs)) if self.has_positions(each)]
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if inputs:
            is_apart = self._keeps_apart(func, name, args, kwargs, inputs) and all(map(self._leading, outputs))
            self._derived |= {id(each): each for each in outputs}
        else:
            is_apart = not any(self._spans_positions(each.shape) for each in outputs)
        if not is_apart:
            raise _MixingError(f"its {name} may mix positions")
        self.calls.append((func, None if name in _RESHAPES else tree_map_only(Tensor, type, (args, kwargs))))
        return result

    def _keeps_apart(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
        if name in _FIRST_OPERAND:
            is_first = len(inputs) == 1 and inputs[0] is args[_FIRST_OPERAND[name]]
            return is_first and not (name.endswith("norm") and self._spans_positions(args[1]))
        if name in _ALONG:
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            default = next((each.default_value for each in func._schema.arguments if each.name == "dim"), None)
            dims, count = tree_leaves(given.get("dim", default)), inputs[0].dim() + (name == "stack")
            return bool(dims) and all(dim is not None and dim % count >= self._leading(inputs[0]) for dim in dims)
        return name in _RESHAPES or name in _ELEMENTWISE or torch.Tag.pointwise in func.tags

    def _leading(self, tensor: Tensor) -> int:
        """Returns how many dimensions in front hold the positions, or 0 if these are anywhere else."""
        for leading in (self._sizes, (math.prod(self._sizes),)):
            if tensor.shape[: len(leading)] == leading and not self._spans_positions(tensor.shape[len(leading) :]):
                return len(leading)
        return 0

    def _spans_positions(self, shape: Sequence[int]) -> bool:
        return any(size and size % prime == 0 for size in shape for prime in self._sizes)
