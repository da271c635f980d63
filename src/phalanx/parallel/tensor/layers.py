"""Puts the collectives around a plan's layers. The layers' own code runs, on this rank's part of their weights.

Invariant: between a row layer and the next column layer, all ranks of the group have the same activations and draw the
same random numbers; from there to the next row layer each has its own. So has a dropout on a split sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, checksum
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.tensor.collectives import at, fan_out, join, join_and_fan_out, sum_and_take, sum_up, take
from phalanx.parallel.tensor.logits import VocabParallelLogits, VocabShard
from phalanx.parallel.tensor.plan import TensorPlan
from phalanx.parallel.tensor.styles import base_layer
from phalanx.runtime.device import seeded

Call = Callable[..., Any]
_SEQUENCE = 1  # the dimension


class TensorParallelModel:
    def __init__(self, plan: TensorPlan, mesh: Mesh) -> None:
        self.plan, self._mesh, self._group = plan, mesh, mesh.tensor
        self._splits = {layer: plan.splits[base_layer(layer).weight] for layer in plan.layers}  # type: ignore[index]
        self.splits = {} if mesh.idle else {p: replace(s, part=mesh.tensor.rank) for p, s in plan.splits.items()}
        self._whole = {
            m: [k for k, p in m.named_parameters(recurse=False) if p not in plan.splits] for m in plan.summed
        }
        self._active, self._keeps_logits = not mesh.idle, False
        self._inputs: list[tuple[Tensor, int, Tensor] | None] = []  # of parents: as given, its version, and fanned out
        self._length: int | None = None  # of the sequence, inside a block that splits it
        self._own_dice: ExitStack | None = None
        self._names: dict[nn.Module, str] = {}

    def attach(self, model: nn.Module, undo: ExitStack) -> None:
        plan = self.plan
        kinds = {"colwise": self._column, "rowwise": self._row, "embedding": self._look_up, "head": self._head}
        wrappers: list[tuple[nn.Module, Call]] = [(module, self._summing) for module in plan.summed]
        inside = {inner for layer in plan.layers for inner in layer.modules()}  # an adapter's dropout follows its layer
        dropouts = (
            m for block in plan.blocks for m in block.modules() if isinstance(m, nn.Dropout) and m not in inside
        )
        wrappers += [(dropout, self._dropping) for dropout in dropouts]
        wrappers += [(layer, kinds[style.partition("_")[0]]) for layer, style in plan.layers.items()]
        wrappers += [*((parent, self._parent) for parent in plan.parents), *((b, self._block) for b in plan.blocks)]
        self._names = {module: name or "the model" for name, module in model.named_modules()} if wrappers else {}
        for module, wrapper in wrappers:
            wrap_method(module, "forward", partial(self._if_active, wrapper, module), undo, Order.TENSOR_PARALLEL)
        for remark in plan.remarks:
            self._mesh.warn(remark)
        if plan.size > 1 and hasattr(model, "generate"):
            wrap_method(model, "generate", self._generate, undo, Order.TENSOR_PARALLEL)
        self._set_counts(locally=self._active)
        undo.callback(self._set_counts, locally=False)

    def vocabulary(self, head: nn.Module) -> VocabShard | None:
        split = self._active and self.plan.layers.get(head) == "head"
        return VocabShard(self._group, self._splits[head].length) if split else None

    @contextmanager
    def keeping_logits(self) -> Iterator[None]:
        """Around a model and its loss. Elsewhere logits are gathered at once, since not every rank may read them."""
        self._keeps_logits = True
        try:
            yield
        finally:
            self._keeps_logits = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a caller that gives the layers their whole weights."""
        active, self._active = self._active, False
        self._set_counts(locally=False)
        try:
            yield
        finally:
            self._active = active
            self._set_counts(locally=active)

    def _if_active(self, wrapper: Call, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self._active:
            return forward(*args, **kwargs)
        with at(self._names[module]):
            return wrapper(module, forward, *args, **kwargs)

    def _block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        blocks, group = self.plan.blocks, self._group
        if block.training and getattr(block, "gradient_checkpointing", False):
            raise UsageError(
                "tensor.sequence_parallel: the model's own gradient checkpointing would recompute a part of the "
                "sequence as if it were the whole; turn it off, and set activation_checkpointing in the config"
            )
        watched = any(each._forward_hooks for each in blocks)  # a hook that collects hidden states wants them whole
        hidden, call = _first_input(forward, args, kwargs)
        if watched or block is blocks[0]:
            length, hidden = hidden.shape[_SEQUENCE], take(hidden, group, _SEQUENCE)
        else:  # the part's own length does not tell the whole's, and an earlier block may have run on another rank
            with DisableTorchFunction():
                length = sum(self._mesh.tensor_host.exchange(hidden.shape[_SEQUENCE], what="the sequence's length"))
        self._length = length
        try:  # what a block draws for a row or for itself is shared; unequal parts must not part the ranks' streams
            with seeded(self._mesh.device, _draw()) if block.training else nullcontext():
                output = call(hidden)
        finally:
            self._length = None
        if not watched and block is not blocks[-1]:
            return output
        whole = join(output if isinstance(output, Tensor) else output[0], group, _SEQUENCE, length)
        return whole if isinstance(output, Tensor) else (whole, *output[1:])

    def _parent(self, _: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Its column layers most often all read its input, whose gradient is then summed once for them all."""
        x, call = _first_input(forward, args, kwargs)
        if kwargs.get("output_attentions"):
            raise UsageError("output_attentions: under tensor parallelism a rank has only some of the heads")
        if self._length is not None:
            x = join_and_fan_out(x, self._group, _SEQUENCE, self._length)
        shares = self._length is None and isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
        self._inputs.append((x, x._version, fan_out(x, self._group)) if shares else None)
        try:
            return call(x)
        finally:
            self._inputs.pop()
            self._share_dice()

    def _column(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        x, call = _first_input(forward, args, kwargs)
        if self._length is None:
            known = self._inputs[-1] if self._inputs else None
            x = known[2] if known and known[0] is x and known[1] == x._version else fan_out(x, self._group)
        self._share_dice()
        output = call(x)
        if self.plan.layers[layer] == "colwise_gather_output":
            return join(output, self._group, -1, self._splits[layer].length)
        if self._inputs:  # the parent ends it, also when a recomputation stops early
            self._part_dice(layer)
        return output

    def _row(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        (x, call), split = _first_input(forward, args, kwargs), self._splits[layer]
        if self.plan.layers[layer] == "rowwise_split_input":
            x = take(x, self._group, -1)
        elif x.shape[-1] == split.length:
            raise UsageError(
                f"tensor.plan: a rowwise layer got all its {split.length} inputs; make the layer before it colwise, "
                "or this one rowwise_split_input"
            )
        try:
            self._part_dice(layer)
            output = call(x)
        finally:
            self._share_dice()
        return sum_up(output, self._group) if self._length is None else sum_and_take(output, self._group, _SEQUENCE)

    def _look_up(self, layer: Any, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        (tokens, call), vocabulary = _first_input(forward, args, kwargs), VocabShard(self._group, layer.num_embeddings)
        places, ours = vocabulary.locate(tokens)
        places = torch.where((tokens < 0) | (tokens >= vocabulary.size), vocabulary.size, places)  # all ranks refuse it
        padding, (start, length) = layer.padding_idx, self._splits[layer].runs(self._group.rank)[0]
        layer.padding_idx = padding - start if padding is not None and 0 <= padding - start < length else None
        try:
            return sum_up(torch.where(ours[..., None], call(places), 0), self._group)
        finally:
            layer.padding_idx = padding

    def _head(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        (x, call), size = _first_input(forward, args, kwargs), self._splits[layer].length
        local = call(fan_out(x, self._group))
        if self._keeps_logits:
            return VocabParallelLogits.of(local, VocabShard(self._group, size))
        return join(local, self._group, -1, size)

    def _dropping(self, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        shared = self._own_dice is None
        self._part_dice(module)
        try:
            return forward(*args, **kwargs)
        finally:
            if shared:
                self._share_dice()

    def _summing(self, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Each rank applies the module's whole parameters to its own part, so their gradients are partial."""
        table: dict[str, Any] = module._parameters
        whole = {key: table[key] for key in self._whole[module]}
        try:
            table |= {
                key: fan_out(parameter, self._group) for key, parameter in whole.items() if parameter.requires_grad
            }
            if module in self.plan.biased and self._group.rank:
                table["bias"] = table["bias"] * 0  # the sum counts it once, and every rank has the same graph
            return forward(*args, **kwargs)
        finally:
            table |= whole

    def _generate(self, generate: Call, /, *args: Any, **kwargs: Any) -> Any:
        """The ranks must sample the same tokens."""
        ours = _draw(), checksum([MicroBatch((args, kwargs), None, 0)])
        seeds, prompts = zip(*self._mesh.tensor_host.exchange(ours, what="model.generate()"), strict=True)
        if len(set(prompts)) > 1:
            raise UsageError(
                "model.generate(): the ranks of a tensor group have different prompts; share by engine.data_rank"
            )
        with seeded(self._mesh.device, seeds[0]):
            return generate(*args, **kwargs)

    def _part_dice(self, module: nn.Module) -> None:
        """The seed comes from the shared stream, which a checkpoint restores, so a recomputation draws the same."""
        if module.training and self._own_dice is None:
            self._own_dice = ExitStack()
            self._own_dice.enter_context(seeded(self._mesh.device, hash((_draw(), self._group.rank))))

    def _share_dice(self) -> None:
        if self._own_dice is not None:
            self._own_dice.close()
            self._own_dice = None

    def _set_counts(self, *, locally: bool) -> None:
        for (module, key), count in self.plan.counts.items():
            setattr(module, key, count // self.plan.size if locally else count)
        for layer, split in self._splits.items():
            if is_hugging_face(base := base_layer(layer), "Conv1D"):  # it shapes its output by this number
                vars(base)["nf"] = (split.shape_of(self._group.rank) if locally else split.shape)[1]


def _draw() -> int:
    with DisableTorchFunction():
        return int(torch.randint(1 << 62, (), device="cpu"))


def _first_input(forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Call]:
    """A call's main input, and the call as a function of it."""
    if args:
        return args[0], lambda x: forward(x, *args[1:], **kwargs)
    key = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs), None)
    return kwargs.get(key or ""), lambda x: forward(**kwargs | ({key: x} if key else {}))
