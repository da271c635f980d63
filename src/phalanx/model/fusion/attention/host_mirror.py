"""Position ids on a GPU that still know their values on the host.

transformers asks of them whether rows are packed, and for some rotary embeddings how long they are. Each question
would make the host wait for the GPU. So the few operations in those questions run on both copies, and the host's copy
answers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function
from torch.utils._pytree import tree_leaves, tree_map_only

from phalanx.model.tensor_calls import name_of
from phalanx.runtime.device import host_copy_of

_ON_BOTH = frozenset(
    {"__getitem__", "expand", "diff", "cumsum", "max", "all", "add", "sub", "__eq__", "eq", "ne", "gt"}
)
_ON_THE_HOST = frozenset({"__bool__", "__int__", "item", "on_host"})


class HostMirroredTensor(Tensor):
    """Every other operation takes it for the tensor on the GPU, and returns a plain tensor."""

    _pair: tuple[Tensor, Tensor, int]  # on the GPU, on the host, and the former's version when they were equal

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, arguments = name_of(function), (tuple(args), kwargs or {})
        tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        if name not in _ON_BOTH | _ON_THE_HOST or not all(map(_is_current, tensors)):
            return _call(function, arguments, 0)
        known = _call(function, arguments, 1)
        if name in _ON_THE_HOST:
            return known
        result = _call(function, arguments, 0)
        return _mirror(result, known) if isinstance(result, Tensor) and not result.is_floating_point() else result


def mirrored(tensor: Any) -> Any:
    """The tensor as it is, unless it was uploaded from the host and has not changed since."""
    with torch._C.DisableTorchFunction():
        known = host_copy_of(tensor) if type(tensor) is Tensor and not tensor.is_cpu else None
    return tensor if known is None else _mirror(tensor, known)


def unmirrored(value: Any) -> Any:
    return value._pair[0] if isinstance(value, HostMirroredTensor) else value


@wrap_torch_function(lambda tensor: (tensor,))
def on_host(tensor: Tensor) -> Tensor:
    """This waits for the GPU only if the tensor is not mirrored. A pipeline sees one call either way."""
    return tensor.cpu()


def _mirror(tensor: Tensor, known: Tensor) -> HostMirroredTensor:
    with torch._C.DisableTorchFunction():
        both = tensor.as_subclass(HostMirroredTensor)
        both._pair = tensor, known, tensor._version
    return both


def _is_current(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(tensor, HostMirroredTensor) and tensor._pair[0]._version == tensor._pair[2]


def _call(function: Any, arguments: Any, side: int) -> Any:
    args, kwargs = tree_map_only(HostMirroredTensor, lambda both: both._pair[side], arguments)
    return function(*args, **kwargs)
