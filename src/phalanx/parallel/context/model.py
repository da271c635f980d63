"""Wraps a model's blocks so that each rank of a context group runs them on its own tokens.

Between blocks, hidden states are a `CutTensor`. So a block's input tells how it is cut, in a recomputation too, and
the model's own code around the blocks sees whole sequences, with their true positions and masks.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed import Group
from phalanx.errors import UsageError
from phalanx.model.batch import map_leaves
from phalanx.model.huggingface import base_of, is_hugging_face, passes_cache
from phalanx.model.kv_cache import cache_off
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.context.cut import Cut, own_random_numbers
from phalanx.parallel.context.layers import cut_arguments, gather_other_sequences, main_input, own_tokens
from phalanx.parallel.context.plan import ContextPlan, Runner
from phalanx.parallel.context.rows import RowMap, rows_of_sequences
from phalanx.parallel.context.tensors import CutOrigin, CutTensor, make_whole
from phalanx.runtime.attributes import overriding
from phalanx.runtime.torch_private import BatchNormBase, is_in_backward, is_in_custom_function

Call = Callable[..., Any]
_KEYWORD = "whole_length"  # it is saved with a recomputed block's inputs, and taken off before the block's `forward`
_CHECKPOINT = "_gradient_checkpointing_func"  # of transformers' blocks
_ROUTING = "router_logits"  # in transformers' outputs, which collect them from inside the blocks


class ContextParallelModel:
    def __init__(self, plan: ContextPlan, group: Group, device: torch.device) -> None:
        self.plan, self._group, self._device = plan, group, device
        self.current: Cut | None = None  # of the block that is running
        self._is_active, self._is_in_engine_call, self._is_in_block = self._group.size > 1, False, False
        self._origins: dict[nn.Module, CutOrigin] = {}
        self._unrelated_dims: set[Any] = set()
        self._cuts_of_call: list[Cut] | None = None  # those of the blocks, while a model of transformers runs

    def attach(self, model: nn.Module, undo: ExitStack, last_stage: Collection[nn.Module]) -> None:
        """Call it before tensor parallelism is attached. Without a pipeline, the last stage is `[model]`."""
        if not self._is_active:
            return
        unlogged = {inner for module in last_stage for inner in module.modules()}
        self._origins = {m: CutOrigin(self._group, name, m in unlogged) for name, m in model.named_modules()}
        for layer, runner in self.plan.layers.items():
            wrap_method(layer, "forward", partial(self._mix, runner, layer), undo, Order.TENSOR_PARALLEL)
        for block in self.plan.blocks:
            wrap_method(block, "forward", partial(self._inside_block, block), undo, Order.TENSOR_PARALLEL)
            wrap_method(block, "forward", partial(self._around_block, block), undo, Order.ENTRY)
            for norm in (module for module in block.modules() if isinstance(module, BatchNormBase)):
                wrap_method(norm, "forward", partial(self._refuse_batch_statistics, norm), undo, Order.TENSOR_PARALLEL)
        ends = _embedding_and_head(model)
        # A layer may have several names, and a second wrapper would cut the first one's tokens again.
        for layer in dict.fromkeys(_token_layers(model, set(self.plan.blocks), ends)):
            wrap_method(layer, "forward", partial(self._on_tokens, layer, layer in ends), undo, Order.ENTRY)
        for module in model.modules():
            if is_hugging_face(module, "PreTrainedModel"):
                wrap_method(module, "forward", partial(self._around_model, module), undo, Order.KV_CACHE)

    def cutting(self) -> AbstractContextManager[None]:
        """Cuts calls without gradients too. Elsewhere they run whole, so one rank alone may call `generate`."""
        return overriding(self, "_is_in_engine_call", True)

    def suspended(self) -> AbstractContextManager[None]:
        """Runs whole sequences, without communication."""
        return overriding(self, "_is_active", False)

    @property
    def cuts(self) -> bool:
        return self._is_active and (self._is_in_engine_call or torch.is_grad_enabled())

    def _around_model(self, model: Any, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self.cuts:
            return forward(*args, **kwargs)
        outer = self._cuts_of_call
        cuts = [] if outer is None else outer
        with overriding(self, "_cuts_of_call", cuts), cache_off([model.config]):
            output = forward(*args, **kwargs)
        # What a classifier has pooled is small, and a script may read it on one rank.
        output = output if is_hugging_face(model, "GenerationMixin") else make_whole(output, most_dims=2)
        origin = self._origins[model]
        if outer is None and cuts and origin.stays_cut and isinstance(output, dict) and _ROUTING in output:
            output[_ROUTING] = map_leaves(partial(_of_all_tokens, cuts[-1], origin), output[_ROUTING])
        return output

    def _around_block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = gather_other_sequences(block, args, kwargs)
        hidden, call = main_input(forward, args, kwargs)
        if not (self.cuts or isinstance(hidden, CutTensor)) or isinstance(block, nn.Embedding):
            return forward(*args, **kwargs)
        origin = self._origins[block]
        if not isinstance(hidden, Tensor) or hidden.dim() != 3:
            raise UsageError(
                f"context.size: {origin.label} does not take hidden states of shape [batch, length, width], so its "
                "sequences cannot be cut; use tensor.size or activation_checkpointing"
            )
        has_cache = passes_cache(args, kwargs)
        if has_cache and torch.is_grad_enabled():
            raise UsageError(
                "context.size: a key-value cache would need whole sequences; pass use_cache=False, and use another "
                "adapter than prefix tuning, which trains a cache"
            )
        batch, length = hidden.shape[:2]
        if has_cache or not batch or length < self._group.size:  # every rank then computes all of it
            return forward(*make_whole(args), **make_whole(kwargs))
        cut, rows = Cut(self._group, batch, length, origin.label), rows_of_sequences(batch, length, self._group.size)
        own = (batch, cut.lengths[self._group.rank])
        if self._cuts_of_call is not None:
            self._cuts_of_call.append(cut)
        output = call(own_tokens(cut, hidden), **{_KEYWORD: length})

        def wrap(local: Tensor) -> Tensor:
            tensor = CutTensor.of(local, rows, origin)
            return tensor.whole() if is_in_custom_function() else tensor  # as in a reentrant checkpoint

        if isinstance(output, Tensor):
            return wrap(output)
        if not isinstance(output, tuple | list):
            raise UsageError(
                f"context.size: {origin.label} returns a {type(output).__name__}; return the hidden states, or a tuple "
                "that begins with them"
            )
        others = (wrap(x) if isinstance(x, Tensor) and x.shape[:-1] == own else x for x in output[1:])
        return type(output)((wrap(output[0]), *others))

    def _inside_block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        cut, settings = None, vars(block)
        if length := kwargs.pop(_KEYWORD, None):
            cut = Cut(self._group, len(main_input(forward, args, kwargs)[0]), length, self._origins[block].label)
            args, kwargs = cut_arguments(cut, block, args, kwargs, self._unrelated_dims)
        with ExitStack() as undo:
            undo.enter_context(own_random_numbers(self._group, self._device, when=bool(cut) and block.training))
            if checkpoint := settings.get(_CHECKPOINT):  # it recomputes the block inside all wrappers
                undo.callback(settings.__setitem__, _CHECKPOINT, checkpoint)
                settings[_CHECKPOINT] = lambda run, *a, **k: checkpoint(partial(self._run_as, cut, run), *a, **k)
            return self._run_as(cut, forward, *args, **kwargs)

    def _run_as(self, cut: Cut | None, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        outer, (self.current, self._is_in_block) = (self.current, self._is_in_block), (cut, True)
        try:
            return forward(*args, **kwargs)
        finally:
            self.current, self._is_in_block = outer

    def _mix(self, runner: Runner, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.current:
            return runner(self.current, layer, forward, *args, **kwargs)
        if is_in_backward() and not self._is_in_block:
            raise UsageError(
                f"context.size: the model recomputes {self._origins[layer].label} apart from its block, as if a part "
                "of the sequence were the whole; turn that off, and set activation_checkpointing in the config"
            )
        return forward(*args, **kwargs)

    def _refuse_batch_statistics(self, norm: BatchNormBase, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.current and (norm.training or norm.running_mean is None):
            raise UsageError(
                f"context.size: {self._origins[norm].label} would see only a part of each sequence; put it in eval "
                "mode, or use a norm of single tokens, such as LayerNorm"
            )
        return forward(*args, **kwargs)

    def _on_tokens(self, layer: nn.Module, may_cut: bool, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a layer outside the blocks that works on each token by itself."""
        if len(args) != 1 or kwargs or not isinstance(x := args[0], Tensor) or self.current or is_in_custom_function():
            return forward(*args, **kwargs)
        size, origin = self._group.size, self._origins[layer]
        if isinstance(x, CutTensor) and x.is_current and not x.is_transposed:
            x = x.compact()
            local, rows = x.local, x.rows
        elif may_cut and self.cuts and x.dim() == 2 + x.is_floating_point() and len(x) and x.shape[1] >= size:
            local = Cut(self._group, len(x), x.shape[1], origin.label).own(x)
            rows = rows_of_sequences(len(x), x.shape[1], size)
        else:
            return forward(x)
        with own_random_numbers(self._group, self._device, when=layer.training):
            return CutTensor.of(forward(local), rows, origin)


def _of_all_tokens(cut: Cut, origin: CutOrigin, logits: Any) -> Any:
    """Gives a router's logits the shape that they have in one process. Those of a layer that ran whole have it."""
    own = cut.lengths[cut.group.rank]
    if type(logits) is not Tensor or logits.shape[:-1] not in ((cut.batch * own,), (cut.batch, own)):
        return logits
    rows = rows_of_sequences(cut.batch, cut.length, cut.group.size)
    return CutTensor.of(logits, rows if logits.dim() == 3 else RowMap(rows.places.ravel(), rows.counts), origin)


def _embedding_and_head(model: nn.Module) -> set[nn.Module]:
    """Returns the layers at which the cut begins and ends, if they are sure to work on each token by itself."""
    base = base_of(model)
    if not is_hugging_face(base, "GenerationMixin"):
        return set()
    layers = [layer for layer in (base.get_input_embeddings(), base.get_output_embeddings()) if layer is not None]
    return {layer for layer in layers if _is_on_single_tokens(layer)}


def _token_layers(module: nn.Module, blocks: set[nn.Module], ends: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields the outermost layers outside the blocks that work on each token by itself."""
    for child in (child for child in module.children() if child not in blocks):
        if child in ends or _is_on_single_tokens(child):
            yield child
        else:
            yield from _token_layers(child, blocks, ends)


def _is_on_single_tokens(layer: Any) -> bool:
    if is_hugging_face(layer, "LoraLayer", "AuxiliaryTrainingWrapper"):
        return _is_on_single_tokens(layer.base_layer if hasattr(layer, "base_layer") else layer.original_module)
    name, forward = type(layer).__name__, type(layer).forward
    if type(layer).__module__.startswith("transformers.") and name.endswith(("RMSNorm", "ScaledWordEmbedding")):
        return True
    if forward is nn.Embedding.forward:
        return layer.max_norm is None and not layer.scale_grad_by_freq
    if forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return len(layer.normalized_shape) == 1
    return forward in (nn.Linear.forward, nn.Dropout.forward, nn.Identity.forward)
