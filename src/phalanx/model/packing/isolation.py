"""Carries the documents' boundaries from a model's `position_ids` to the layers that need them.

Many blocks pass no position ids on, and a recomputed block runs outside the model's call. So each block gets the
boundaries as one more keyword, which is saved with its inputs and taken off again before its own `forward`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from phalanx.model.blocks import find_blocks
from phalanx.model.fusion.attention.host_mirror import mirrored, to_cpu
from phalanx.model.huggingface import passes_cache
from phalanx.model.packing.regrouping import Documents, run_by_document, run_varlen
from phalanx.model.packing.state_functions import run_with_packed_projections
from phalanx.model.patching import Order, wrap_method

_KEYWORD = "packed_documents"
Run = Callable[..., Any]  # takes the documents, a layer's `forward`, its arguments and its keywords
_isolated: WeakKeyDictionary[nn.Module, "_CurrentDocuments"] = WeakKeyDictionary()


class Isolation(NamedTuple):
    """The names of the layers that see one document at a time, by how they do."""

    varlen: list[str]  # their kernels take `seq_idx` or `cu_seqlens`
    padded: list[str]  # documents of similar length make a batch
    exact: list[str]  # only documents of equal length do
    inside: list[str]  # only their convolution and their scan see the boundaries


def isolate_documents(model: nn.Module, isolation: Isolation, undo: ExitStack) -> None:
    """Resets these layers wherever the `position_ids` restart, in calls of `model` with no mask and no cache."""
    runs: dict[nn.Module, Run] = {}
    ways: list[Run] = [
        run_varlen,
        run_by_document,
        partial(run_by_document, may_pad=False),
        run_with_packed_projections,
    ]
    for names, run in zip(isolation, ways, strict=True):
        runs |= dict.fromkeys(map(model.get_submodule, names), run)
    if not runs:
        return
    current = _CurrentDocuments()
    wrap_method(model, "forward", current.read, undo, Order.ENTRY)
    for layer, run in runs.items():
        wrap_method(layer, "forward", partial(current.run, run), undo, Order.AROUND_COMPILE)
        _isolated[layer] = current
        undo.callback(_isolated.pop, layer, None)
    for block in find_blocks(model):
        if not runs.keys().isdisjoint(block.modules()):
            wrap_method(block, "forward", current.give, undo, Order.ENTRY)
            wrap_method(block, "forward", current.take, undo, Order.AROUND_COMPILE)


def documents_of(layer: nn.Module) -> Documents | None:
    """Returns the documents that an isolated layer keeps apart in the call that is running."""
    return _isolated[layer].documents if layer in _isolated else None


def without_isolation(layer: nn.Module) -> AbstractContextManager[None]:
    """Surrounds a call of a layer whose caller keeps the documents apart itself."""
    return _isolated[layer].set_to(None) if layer in _isolated else nullcontext()


def takes_position_ids(model: nn.Module) -> bool:
    """Whether a call may have them. A model without positions, such as Mamba, ignores them among its keywords."""
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == "position_ids" or each.kind is each.VAR_KEYWORD for each in parameters)


class _CurrentDocuments:
    """The wrappers, and the documents of the call that is running."""

    def __init__(self) -> None:
        self.documents: Documents | None = None

    def read(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        positions = kwargs.get("position_ids")
        may_be_packed = positions is not None and kwargs.get("attention_mask") is None
        with self.set_to(_find_documents(positions) if may_be_packed and not passes_cache(args, kwargs) else None):
            return forward(*args, **kwargs)

    def give(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs, **{_KEYWORD: self.documents})

    def take(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.set_to(kwargs.pop(_KEYWORD)):
            return forward(*args, **kwargs)

    def run(self, run: Run, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.documents is None:
            return forward(*args, **kwargs)
        return run(self.documents, forward, args, kwargs)

    @contextmanager
    def set_to(self, documents: Documents | None) -> Iterator[None]:
        outer, self.documents = self.documents, documents
        try:
            yield
        finally:
            self.documents = outer


def _find_documents(positions: Any) -> Documents | None:
    """Returns None if each sequence is one document. As in transformers, a document begins at any jump."""
    on_cpu: Tensor = to_cpu(mirrored(positions))
    if on_cpu.dim() == 3:  # multimodal rotary embeddings have the text's positions first
        on_cpu = on_cpu[0]
    batch, length = on_cpu.shape
    jumps = (on_cpu.diff() != 1).nonzero().tolist()
    if not jumps:
        return None
    starts = {sequence * length + before + 1 for sequence, before in jumps}
    return Documents(batch, length, tuple(sorted(starts.union(range(0, batch * length + 1, length)))))
