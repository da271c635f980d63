"""Wraps a plan's layers in collectives. The layers' own code runs, on this rank's shard of their weights.

Invariant: from a row-parallel layer to the next column-parallel one, all ranks of the group have the same activations
and the same rng state. From there to the next row-parallel layer each rank has its own. So has a dropout on a sharded
sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import even_run
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, checksum
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.tensor.collectives import (
    copy_to_tp,
    gather_from_sp,
    gather_from_tp,
    labelled,
    reduce_from_tp,
    reduce_scatter_to_sp,
    scatter_to_tp,
)
from phalanx.parallel.tensor.logits import VocabParallelLogits
from phalanx.parallel.tensor.plan import TensorPlan
from phalanx.parallel.tensor.styles import base_layer
from phalanx.parallel.tensor.vocabulary import VocabShard
from phalanx.runtime.device import seeded
from phalanx.runtime.torch_private import DisableTorchFunction

Call = Callable[..., Any]
_SEQUENCE_DIM = 1


class _SharedInput(NamedTuple):
    """A parent module's input, which its column-parallel layers copy to the tensor group once."""

    original: Tensor
    version: int
    copied: Tensor


class TensorParallelModel:
    def __init__(self, plan: TensorPlan, mesh: Mesh) -> None:
        self.plan, self._mesh, self._group = plan, mesh, mesh.tensor
        self._splits = {layer: plan.splits[base_layer(layer).weight] for layer in plan.layers}  # type: ignore[index]
        self.splits = {} if mesh.idle else {p: replace(s, part=mesh.tensor.rank) for p, s in plan.splits.items()}
        self._replicated = {
            m: [key for key in keys if m._parameters[key] not in plan.splits] for m, keys in plan.summed.items()
        }
        self._active, self._keeps_logits = not mesh.idle, False
        self._inputs: list[_SharedInput | None] = []  # one for each parent whose call is under way
        self.sequence_length: int | None = None  # set inside a sequence-parallel block
        self._local_rng: ExitStack | None = None
        self._names: dict[nn.Module, str] = {}

    def attach(self, model: nn.Module, undo: ExitStack) -> None:
        plan = self.plan
        kinds = {
            "colwise": self._column_parallel,
            "rowwise": self._row_parallel,
            "embedding": self._embedding,
            "head": self._head,
        }
        wrappers: list[tuple[nn.Module, Call]] = [(module, self._reduce_parameter_grads) for module in plan.summed]
        inside = {inner for layer in plan.layers for inner in layer.modules()}  # an adapter's dropout follows its layer
        dropouts = (
            m for block in plan.blocks for m in block.modules() if isinstance(m, nn.Dropout) and m not in inside
        )
        wrappers += [(dropout, self._dropout) for dropout in dropouts]
        wrappers += [(layer, kinds[style.partition("_")[0]]) for layer, style in plan.layers.items()]
        wrappers += [(layer, self._with_shared_rng) for layer in plan.unsplit_adapters]
        wrappers += [(layer, self._latent_projection) for layer in plan.rotary_widths]
        wrappers += [(parent, self._parent) for parent in plan.parents]
        wrappers += [(block, self._block) for block in plan.blocks]
        self._names = {module: name or "the model" for name, module in model.named_modules()} if wrappers else {}
        for module, wrapper in wrappers:
            wrap_method(module, "forward", partial(self._if_active, wrapper, module), undo, Order.TENSOR_PARALLEL)
        for remark in plan.remarks:
            self._mesh.warn(remark)
        if plan.size > 1 and hasattr(model, "generate"):
            wrap_method(model, "generate", self._generate, undo, Order.TENSOR_PARALLEL)
        self._set_head_counts(locally=self._active)
        undo.callback(self._set_head_counts, locally=False)

    def vocabulary(self, head: nn.Module) -> VocabShard | None:
        is_split = self._active and self.plan.layers.get(head) == "head"
        return VocabShard(self._group, self._splits[head].length) if is_split else None

    @contextmanager
    def keeping_logits(self) -> Iterator[None]:
        """Keeps the logits sharded. Outside it they are all-gathered at once, since not every rank may read them."""
        self._keeps_logits = True
        try:
            yield
        finally:
            self._keeps_logits = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Turns the collectives off, for a caller that gives the layers their full weights."""
        active, self._active = self._active, False
        self._set_head_counts(locally=False)
        try:
            yield
        finally:
            self._active = active
            self._set_head_counts(locally=active)

    def _if_active(self, wrapper: Call, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self._active:
            return forward(*args, **kwargs)
        with labelled(self._names[module]):
            return wrapper(module, forward, *args, **kwargs)

    def _block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a block on this rank's shard of the sequence. The first block scatters it, and the last gathers it."""
        blocks, group = self.plan.blocks, self._group
        if block.training and getattr(block, "gradient_checkpointing", False):
            raise UsageError(
                "tensor.sequence_parallel: the model's own gradient checkpointing would recompute a part of the "
                "sequence as if it were the whole; turn it off, and set activation_checkpointing in the config"
            )
        has_hooks = any(each._forward_hooks for each in blocks)  # which may collect the full hidden states
        hidden, call = _first_input(forward, args, kwargs)
        if has_hooks or block is blocks[0]:
            length, hidden = hidden.shape[_SEQUENCE_DIM], scatter_to_tp(hidden, group, _SEQUENCE_DIM)
        else:  # a shard does not tell the full length, and the previous block may be on another pipeline stage
            with DisableTorchFunction():
                length = sum(self._mesh.tensor_host.exchange(hidden.shape[_SEQUENCE_DIM], what="the sequence's length"))
        self.sequence_length = length
        try:  # shards of unequal length draw unequally many numbers, which must not desynchronize the ranks' rng
            with seeded(self._mesh.device, _draw_seed()) if block.training else nullcontext():
                output = call(hidden)
        finally:
            self.sequence_length = None
        if not has_hooks and block is not blocks[-1]:
            return output
        full = gather_from_tp(output if isinstance(output, Tensor) else output[0], group, _SEQUENCE_DIM, length)
        return full if isinstance(output, Tensor) else (full, *output[1:])

    def _parent(self, _: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a parent of column-parallel layers. Those that read its input share one all-reduce in backward."""
        x, call = _first_input(forward, args, kwargs)
        if kwargs.get("output_attentions"):
            raise UsageError("output_attentions: under tensor parallelism a rank has only some of the heads")
        if self.sequence_length is not None:
            x = gather_from_sp(x, self._group, _SEQUENCE_DIM, self.sequence_length)
        shares = self.sequence_length is None and isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
        self._inputs.append(_SharedInput(x, x._version, copy_to_tp(x, self._group, True)) if shares else None)
        try:
            return call(x)
        finally:
            self._inputs.pop()
            self._restore_rng()

    def _column_parallel(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        x, call = _first_input(forward, args, kwargs)
        if self.sequence_length is None:
            shared = self._inputs[-1] if self._inputs else None
            if shared and shared.original is x and shared.version == x._version:
                x = shared.copied
            else:
                x = copy_to_tp(x, self._group, True)
        self._restore_rng()
        output = call(x)
        if self.plan.layers[layer] == "colwise_gather_output":
            return gather_from_tp(output, self._group, -1, self._splits[layer].length)
        if layer in self.plan.shared_heads:
            output = self._with_whole_heads(layer, output)
        if self._inputs:  # the parent restores the rng, even when a recomputation stops early
            self._fork_rng(layer)
        return output

    def _with_whole_heads(self, layer: nn.Module, output: Tensor) -> Tensor:
        """Replaces this rank's shards of the keys and values with the heads that its queries attend to."""
        (heads, shared), split, group = self.plan.shared_heads[layer], self._splits[layer], self._group
        lengths = [length for _, length in split.runs(group.rank)]
        sections = list(output.split(lengths, -1)) if lengths[1:] else [output]
        for index in shared:
            whole = gather_from_sp(sections[index], group, -1, split.sections[index])
            sections[index] = heads.select(whole, -1, group.rank)
        return torch.cat(sections, -1) if lengths[1:] else sections[0]

    def _latent_projection(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        """Runs latent attention's down-projection, whose rotary key goes straight to each rank's own heads."""
        output, width = forward(*args, **kwargs), self.plan.rotary_widths[layer]
        return torch.cat([output[..., :-width], copy_to_tp(output[..., -width:], self._group)], -1)

    def _row_parallel(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        x, call = _first_input(forward, args, kwargs)
        split = self._splits[layer]
        if self.plan.layers[layer] == "rowwise_split_input":
            x = scatter_to_tp(x, self._group, -1)
        elif x.shape[-1] == split.length:
            raise UsageError(
                f"tensor.plan: a rowwise layer got all its {split.length} inputs; make the layer before it colwise, "
                "or this one rowwise_split_input"
            )
        try:
            self._fork_rng(layer)
            output = call(x)
        finally:
            self._restore_rng()
        if self.sequence_length is None:
            return reduce_from_tp(output, self._group)
        return reduce_scatter_to_sp(output, self._group, _SEQUENCE_DIM)

    def _embedding(self, layer: Any, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        tokens, call = _first_input(forward, args, kwargs)
        vocabulary = VocabShard(self._group, layer.num_embeddings)
        indices, is_local = vocabulary.locate(tokens)
        # A token outside the vocabulary must raise on every rank.
        indices = torch.where((tokens < 0) | (tokens >= vocabulary.size), vocabulary.size, indices)
        padding, (start, length) = layer.padding_idx, self._splits[layer].runs(self._group.rank)[0]
        layer.padding_idx = padding - start if padding is not None and 0 <= padding - start < length else None
        try:
            return reduce_from_tp(torch.where(is_local[..., None], call(indices), 0), self._group)
        finally:
            layer.padding_idx = padding

    def _head(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        x, call = _first_input(forward, args, kwargs)
        size = self._splits[layer].length
        local = call(copy_to_tp(x, self._group))
        if self._keeps_logits:
            return VocabParallelLogits.of(local, VocabShard(self._group, size))
        return gather_from_tp(local, self._group, -1, size)

    def _dropout(self, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        was_shared = self._local_rng is None
        self._fork_rng(module)
        try:
            return forward(*args, **kwargs)
        finally:
            if was_shared:
                self._restore_rng()

    def _with_shared_rng(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a layer that is not split, and so must drop the same inputs on all ranks."""
        was_local = self._local_rng is not None
        self._restore_rng()
        output = forward(*args, **kwargs)
        if was_local:
            self._fork_rng(layer)
        return output

    def _reduce_parameter_grads(self, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """All-reduces the gradients of replicated parameters that each rank applies to its own activations."""
        table: dict[str, Any] = module._parameters
        replicated = {key: table[key] for key in self._replicated[module]}
        try:
            table |= {
                key: copy_to_tp(parameter, self._group)
                for key, parameter in replicated.items()
                if parameter.requires_grad
            }
            table |= {key: self._own_rows(module, key) for key in replicated if (module, key) in self.plan.sliced}
            if module in self.plan.biased and self._group.rank:
                table["bias"] = table["bias"] * 0  # the all-reduce adds it once, and all ranks keep the same graph
            return forward(*args, **kwargs)
        finally:
            table |= replicated

    def _own_rows(self, module: Any, key: str) -> Tensor:
        whole, heads, group = module._parameters[key], self.plan.sliced[module, key], self._group
        if heads:
            return heads.select(whole, 0, group.rank)
        return whole.narrow(0, *even_run(len(whole), group.size, group.rank))

    def _generate(self, generate: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `generate` with one seed on all ranks, since they must sample the same tokens."""
        local = _draw_seed(), checksum([MicroBatch((args, kwargs), None, 0)])
        seeds, prompts = zip(*self._mesh.tensor_host.exchange(local, what="model.generate()"), strict=True)
        if len(set(prompts)) > 1:
            raise UsageError(
                "model.generate(): the ranks of a tensor group have different prompts; share by engine.data_rank"
            )
        with seeded(self._mesh.device, seeds[0]):
            return generate(*args, **kwargs)

    def _fork_rng(self, module: nn.Module) -> None:
        """Gives this rank its own rng. It is seeded from the shared one, so a recomputation draws the same numbers."""
        if module.training and self._local_rng is None:
            self._local_rng = ExitStack()
            self._local_rng.enter_context(seeded(self._mesh.device, hash((_draw_seed(), self._group.rank))))

    def _restore_rng(self) -> None:
        if self._local_rng is not None:
            self._local_rng.close()
            self._local_rng = None

    def _set_head_counts(self, *, locally: bool) -> None:
        for (module, key), (whole, local) in self.plan.counts.items():
            setattr(module, key, local if locally else whole)
        for layer, split in self._splits.items():
            base = base_layer(layer)
            if is_hugging_face(base, "Conv1D"):  # it shapes its output by this number
                vars(base)["nf"] = (split.shape_of(self._group.rank) if locally else split.shape)[1]


def _draw_seed() -> int:
    with DisableTorchFunction():
        return int(torch.randint(1 << 62, (), device="cpu"))


def _first_input(forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Call]:
    """Returns a call's main input, and the call as a function of that input."""
    if args:
        return args[0], lambda x: forward(x, *args[1:], **kwargs)
    if not kwargs:
        return None, lambda _: forward()
    key = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return kwargs[key], lambda x: forward(**kwargs | {key: x})
