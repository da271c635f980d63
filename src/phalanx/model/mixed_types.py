"""Lets a model compute on inputs that are wider than its weights, such as an fp32 timestep under bf16.

Such an input keeps its dtype, and torch promotes what is computed from it. Only calls that need a single dtype are
changed: a matmul or a convolution runs in the narrow one, and any other call that torch refuses runs in fp32.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.batch import tensors_of
from phalanx.model.block_modes import BlockMode, BlockWrappers
from phalanx.model.tensor_calls import tensors_among

_MATMULS = frozenset(
    """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addbmm baddbmm einsum tensordot
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward""".split()  # noqa: SIM905
)
_NORMS_WITH_STATISTICS = ("batch_norm", "instance_norm")


class MixedTypes(BlockMode):
    """Casts the arguments of calls that mix dtypes. It stays off until the model is given a wide input."""

    def __init__(self, dtype: torch.dtype, casting: Collection[nn.Module], blocks: BlockWrappers | None = None) -> None:
        """The `casting` layers cast their own inputs."""
        super().__init__()
        self._dtype, self._casting, self._is_needed = dtype, casting, False
        self._blocks, self._casts = blocks, 0
        self._needs_no_casts: dict[
            tuple[nn.Module, bool], bool
        ] = {}  # by block and training mode, for narrow arguments

    def notice(self, inputs: Any) -> None:
        """Looks at a call's inputs before the model runs."""
        self._is_needed = self._is_needed or self._has_wide(inputs)
        if self._is_needed and self._blocks:
            self._blocks.attach()

    def scope(self) -> AbstractContextManager[Any]:
        """Returns the context for a forward pass, and for a backward pass, which may recompute the forward pass."""
        return self if self._is_needed else nullcontext()

    def is_needed_in(self, block: nn.Module, arguments: Any) -> bool:
        """Whether a wide argument may meet a weight whose layer does not cast it. The compiler cannot see this mode."""
        if not (self._is_needed and self._has_wide(arguments)):
            return False
        owners = (module for module in block.modules() if any(p is not None for p in module._parameters.values()))
        return not all(module in self._casting for module in owners)

    def call_block(self, block: nn.Module, arguments: Any, forward: Callable[[], Any]) -> Any:
        """Stays out of a block that gets no wide argument, once a call has shown that none reaches it another way."""
        key, casts, is_narrow = (block, block.training), self._casts, not self._has_wide(arguments)
        if is_narrow and self._needs_no_casts.get(key):
            return forward()
        with self:
            output = forward()
        if is_narrow:
            self._needs_no_casts.setdefault(key, casts == self._casts)
        return output

    def _has_wide(self, tree: Any) -> bool:
        return any(t.is_floating_point() and not _holds(self._dtype, t.dtype) for t in tensors_of(tree))

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "backward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # torch takes a mode off while it handles a call
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        # Some losses accept two dtypes, and then fail in backward.
        if not (name in _MATMULS or name.endswith("_loss")):
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not _tensors_if_mixed(args, kwargs):
                    raise
        if tensors := _tensors_if_mixed(args, kwargs):
            dtype, self._casts = _common_dtype(name, tensors, kwargs), self._casts + 1
            args, kwargs = _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}
        return function(*args, **kwargs)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or wide.itemsize > narrow.itemsize


def _tensors_if_mixed(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns a call's floating-point tensors if they have several dtypes, and else none."""
    tensors = [tensor for tensor in tensors_among((*args, *kwargs.values())) if tensor.is_floating_point()]
    return tensors if len({tensor.dtype for tensor in tensors}) > 1 else []


def _common_dtype(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.dtype:
    """Chooses a call's dtype. A tensor that the call writes is never cast, since the write would go to the copy."""
    if isinstance(out := kwargs.get("out"), Tensor):
        return out.dtype
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return tensors[0].dtype
    if name in _NORMS_WITH_STATISTICS:
        return tensors[-1].dtype
    if name in _MATMULS:
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
        return min((tensor.dtype for tensor in weights or tensors), key=lambda dtype: dtype.itemsize)
    return torch.float32


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype:
        return value.to(dtype)
    return value
