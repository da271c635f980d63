"""Keeps a CPU copy beside position ids on a GPU, so that reading them does not synchronize.

transformers reads them to learn whether sequences are packed, and for some rotary embeddings how long they are. Each
read would make the host wait for the GPU. So the few operations involved run on both copies, and the CPU's copy
answers.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import wrap_torch_function

from phalanx.model.tensor_calls import name_of
from phalanx.runtime.device import host_copy_of
from phalanx.runtime.torch_private import DisableTorchFunction, tree_leaves, tree_map_only

_ON_BOTH = frozenset(
    {"__getitem__", "expand", "diff", "cumsum", "max", "all", "add", "sub", "__eq__", "eq", "ne", "gt"}
)
_ON_THE_CPU = frozenset({"__bool__", "__int__", "item", "to_cpu"})


class HostMirroredTensor(Tensor):
    """A GPU tensor with a CPU copy. Operations that are not listed above use the former, and return a plain tensor."""

    _pair: tuple[Tensor, Tensor, int]  # on the GPU, on the CPU, and the former's version when they were equal

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, arguments = name_of(function), (tuple(args), kwargs or {})
        tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        if name not in _ON_BOTH | _ON_THE_CPU or not all(map(_is_current, tensors)):
            return _call(function, arguments, 0)
        cpu_copy = _call(function, arguments, 1)
        if name in _ON_THE_CPU:
            return cpu_copy
        result = _call(function, arguments, 0)
        return _mirror(result, cpu_copy) if isinstance(result, Tensor) and not result.is_floating_point() else result


def mirrored(tensor: Any) -> Any:
    """Mirrors a tensor that was uploaded from the CPU and has not changed since. Anything else is returned as it is."""
    with DisableTorchFunction():
        cpu_copy = host_copy_of(tensor) if type(tensor) is Tensor and not tensor.is_cpu else None
    return tensor if cpu_copy is None else _mirror(tensor, cpu_copy)


def unmirrored(value: Any) -> Any:
    return value._pair[0] if isinstance(value, HostMirroredTensor) else value


@wrap_torch_function(lambda tensor: (tensor,))
def to_cpu(tensor: Tensor) -> Tensor:
    """Copies to the CPU, and waits for the GPU only if there is no mirror. A pipeline sees one call either way."""
    return tensor.cpu()


def _mirror(tensor: Tensor, cpu_copy: Tensor) -> HostMirroredTensor:
    with DisableTorchFunction():
        both = tensor.as_subclass(HostMirroredTensor)
        both._pair = tensor, cpu_copy, tensor._version
    return both


def _is_current(tensor: Tensor) -> bool:
    with DisableTorchFunction():
        return isinstance(tensor, HostMirroredTensor) and tensor._pair[0]._version == tensor._pair[2]


def _call(function: Any, arguments: Any, side: int) -> Any:
    args, kwargs = tree_map_only(HostMirroredTensor, lambda both: both._pair[side], arguments)
    return function(*args, **kwargs)
