"""Selective recomputation: a block's second run takes the outputs of its costly operations from the first.

Outputs are copied as they are kept, because a collective or a native kernel may overwrite one without a trace. They go
through the saved-tensor hooks around the block, so activation offload moves them as it moves the block's inputs.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from phalanx.runtime.torch_private import (
    TorchDispatchMode,
    current_dispatch_mode,
    top_saved_tensors_hooks,
    tree_leaves,
    tree_map_only,
)

_ATTENTION = frozenset(
    [
        "phalanx::attend",
        "aten::_flash_attention_forward",
        "aten::_scaled_dot_product_cudnn_attention",
        "aten::_scaled_dot_product_efficient_attention",
        "aten::_scaled_dot_product_flash_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
    ]
)
# Those of experts are left out: they have a row for each of a token's experts.
_MATMULS = frozenset(["phalanx::matmul", "aten::mm", "aten::addmm", "aten::_scaled_mm"])
_THIN = 8  # a matmul with this many times more outputs than inputs, as in LoRA, is cheap beside its memory
KEPT_OPERATIONS: dict[object, frozenset[str]] = {"keep_attention": _ATTENTION, "keep_matmuls": _ATTENTION | _MATMULS}

_is_suspended = ContextVar("is_suspended", default=False)


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """Surrounds work that a block's second run may not repeat in the same order, or that is too large to keep."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def is_keeping_outputs() -> bool:
    """Whether a native kernel must run as an operator, for its output to be seen."""
    return isinstance(current_dispatch_mode(), KeptOutputs)


class KeptOutputs(TorchDispatchMode):
    """Entered around each run of one call of a block. The first run keeps, the second takes, and any other computes."""

    def __init__(self, operations: frozenset[str]) -> None:
        super().__init__()
        self._operations, self._runs = operations, 0
        self._hooks = top_saved_tensors_hooks(False)
        self._kept: deque[tuple[Any, Any]] = deque()  # each call's outline, and its outputs
        self._needed, self._watching = 0, ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled block would run uncompiled

    def __enter__(self) -> Any:
        self._runs += 1
        if self._runs == 1:
            pack, unpack = top_saved_tensors_hooks(False)
            self._watching.enter_context(saved_tensors_hooks(partial(self._note_save, pack), unpack))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._watching.close()
        while len(self._kept) > self._needed:  # a recomputation stops at the last tensor that backward needs
            self._kept.pop()
        self._needed = 0
        super().__exit__(*error)

    def _note_save(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        self._needed = len(self._kept)
        return pack(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name().partition(".")[0]
        if name not in self._operations or _is_suspended.get() or _is_left_out(name, func, args, kwargs):
            return func(*args, **kwargs)
        outline = func, [(each.shape, each.dtype) for each in tree_leaves(args) if isinstance(each, Tensor)]
        if self._runs == 1:
            outputs = func(*args, **kwargs)
            self._kept.append((outline, tree_map_only(Tensor, self._keep, outputs)))
            return outputs
        if not self._kept or self._kept[0][0] != outline:  # this run has taken another path than the first
            self._kept.clear()
            return func(*args, **kwargs)
        outputs = tree_map_only(partial, lambda unpack: unpack(), self._kept.popleft()[1])
        return kwargs["out"].copy_(outputs) if "out" in kwargs else outputs

    def _keep(self, output: Tensor) -> Callable[[], Tensor]:
        pack, unpack = self._hooks or (_itself, _itself)
        return partial(unpack, pack(output.clone()))


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _is_left_out(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a thin matmul, or attention with torch's dropout, whose draws later calls depend on."""
    if name in _MATMULS:
        inputs, outputs = args[2 if name == "aten::addmm" else 1].shape
        return outputs > _THIN * inputs
    names = (argument.name for argument in func._schema.arguments)
    return bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))
