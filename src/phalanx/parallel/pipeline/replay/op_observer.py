"""Observes every torch call of a tracing run."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.errors import UsageError
from phalanx.model.tensor_calls import METADATA, name_of, tensors_among
from phalanx.runtime.torch_private import DisableTorchFunction, is_alias_of, tree_map_only

_ASSIGNING = frozenset(
    f"__{name}__"
    for name in "set setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)


class OpObserver(TorchFunctionMode):
    """Records which tensors are read and created, and refuses writes that other stages would miss."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        absent: Collection[Tensor],
        *,
        crosses: Callable[[Tensor], bool],
        on_gradient: Callable[[Any], None],
        on_use: Callable[[Tensor], None],
    ) -> None:
        """`crosses` tells whether later stages may have a copy of a tensor that this stage did not compute."""
        super().__init__()
        self._absent, self._crosses, self._on_gradient = set(map(id, absent)), crosses, on_gradient
        self._on_use = on_use
        self._parameters = {id(parameter): name for name, parameter in parameters.items()}
        self._read_only = WeakIdKeyDictionary()  # views that must not be written, and why
        self.read: set[int] = set()  # ids; they mean something only for tensors that outlive the run
        self.created: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := name_of(function)) in METADATA:
            return function(*args, **kwargs)
        if function is torch.autograd.grad:
            self._on_gradient(args[1])
        tensors = list(tensors_among((*args, *kwargs.values())))
        for target in _written(function, tensors, args, kwargs):
            if reason := self._why_read_only(target, name):
                raise UsageError(f"the model cannot be split, since its forward {reason}")
        given = set(map(id, tensors))
        for tensor in tensors:
            self._on_use(tensor)
        self.read |= given
        if given & self._absent:  # any value lets the run go on, and it is repeated with the true one
            args, kwargs = tree_map_only(Tensor, self._zeros_if_absent, (tuple(args), kwargs))
        result = function(*args, **kwargs)
        created = [tensor for tensor in tensors_among([result]) if id(tensor) not in given]
        self.created += map(weakref.ref, created)
        if tensors and (reason := self._why_read_only(tensors[0], name)):
            with DisableTorchFunction():
                for tensor in created:
                    if name in ("data", "detach") or is_alias_of(tensor, tensors[0]):
                        self._read_only[tensor] = reason
        return result

    def _why_read_only(self, tensor: Tensor, call: str) -> str | None:
        if name := self._parameters.get(id(tensor)):
            return f"changes parameter {name}, and micro-batches overlap; change it between steps"
        if call == "data" and self._crosses(tensor):
            return "changes an input or an earlier stage's value through `.data`, which later stages would miss"
        return self._read_only.get(tensor)

    def _zeros_if_absent(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._absent:
            return tensor
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _written(function: Any, tensors: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _ASSIGNING or kwargs.get("inplace"):
        return list(tensors_among(args[:1])) or tensors[:1]
    return list(tensors_among([kwargs.get("out")]))
