"""Takes one micro-batch forward and backward through the model's own code, on meta tensors, as a rank would.

The engine's own wrappers split, recompute and score it. Of blocks that are alike only one runs, and stands for the
others; the first and the last always run, since their neighbours differ.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import ConfigError, first_line
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.hardware import DeviceSpec
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.finetune.planner.meter import Kernels, Meter
from phalanx.finetune.planner.stand_ins import FakeGroup, attend_across, route_evenly, run_few_tiles
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.model.fusion import fuse_layers
from phalanx.model.patching import Order, wrap_method
from phalanx.model.recompute import recomputers
from phalanx.model.results import Loss
from phalanx.model.tiles import tile_size
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.parallel.tiled_mlps import tile_mlps
from phalanx.runtime.device import HOST
from phalanx.runtime.torch_private import assuming_all_nonzero


@dataclass
class SectionCost:
    """The memory and time of one section of a model: what precedes the blocks, one block, or the head and the loss."""

    kept: int = 0  # bytes, from its forward to its backward
    peak: int = 0  # the most at any time, less what the sections before it keep
    returning: int = 0  # the same, in backward alone
    largest: int = 0  # of the tensors that its forward makes
    forward: float = 0.0  # seconds
    backward: float = 0.0
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by axis
    output: int = 0  # bytes that it hands to the next


class UnplannableError(ConfigError):
    """The model's code needs values, which a plan does not have."""


def dry_run(meta_model: MetaModel, layout: Layout, device: DeviceSpec, size: int, length: int) -> list[SectionCost]:
    """Returns the cost of each section of the model, for a micro-batch of `size` sequences of `length` tokens."""
    meta_model.splits(layout)  # which raises the engine's own refusals
    try:
        sections = _dry_run(meta_model, layout, device, size, -(-length // layout.context))
    except Exception as error:  # whatever the model's own code raises
        model = type(meta_model.base).__name__
        raise UnplannableError(
            f"{model} cannot be planned, since it does not run on shapes alone: {first_line(error)}"
        ) from error
    # A rank of a context group has its own part of the hidden states, but the positions and angles of all tokens.
    front, whole = sections[0], (layout.context - 1) * max(sections[0].kept - sections[0].output, 0)
    return [replace(front, kept=front.kept + whole, peak=front.peak + whole), *sections[1:]]


def _dry_run(meta_model: MetaModel, layout: Layout, device: DeviceSpec, size: int, length: int) -> list[SectionCost]:
    if isinstance(layout.recomputes, str):  # each operation passes through Python once more
        device = replace(device, call=2 * device.call)
    meter = Meter(device, packed=meta_model.job.data.packed)
    across = partial(attend_across, layout.context, device, meter) if layout.context > 1 else None
    blocks, kernels, config = (
        meta_model.blocks,
        Kernels(device, meter, across),
        layout.applied_to(meta_model.job.engine),
    )
    tensor, splits = meta_model.tensor(layout.tensor, layout.sequence_parallel), meta_model.splits(layout)
    width = length * (meta_model.source.task.documents if meta_model.job.data.packed else 1)
    tracker, group = _SectionTracker(meter), FakeGroup("tensor", tensor.size, device, meter, width)
    model, base = meta_model.model, meta_model.base
    first_of_kind: dict[Any, nn.Module] = {}
    representatives = {block: first_of_kind.setdefault(meta_model.kinds[block], block) for block in blocks[1:-1]}
    sections = {block: SectionCost() for block in blocks if representatives.get(block, block) is block}
    front, back = tracker.current, SectionCost()
    mesh: Any = SimpleNamespace(tensor=group, tensor_host=group, device=HOST, idle=False, warn=lambda _: None)
    job, task = meta_model.job, meta_model.source.task
    with ExitStack() as undo:
        split = TensorParallelModel(tensor, mesh)
        options = LossOptions(
            transform=task.guess_transform(base),
            vocab_shard=split.vocabulary(base.get_output_embeddings()),
            fuse=job.engine.fuse_layers,
            on_gpu=device.is_gpu,
        )
        loss_fn = task.build_loss(base, options)
        for parameter in meta_model.parameters_of(sections):
            shape = splits[parameter].shape_of(0) if parameter in splits else parameter.shape
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = torch.empty(shape, dtype=meta_model.dtypes[parameter], device="meta")
            if parameter.requires_grad:  # the engine takes each gradient as it appears
                undo.enter_context(parameter.register_post_accumulate_grad_hook(_drop_gradient))
        if job.engine.fuse_layers:
            fuse_layers(model, undo, on_gpu=device.is_gpu)
        split.attach(model, undo)
        run_tiles = partial(run_few_tiles, meter, kernels)
        experts, tile = (
            FakeGroup("expert", layout.expert, device, meter),
            tile_size(config, on_gpu=device.is_gpu, experts=True),
        )
        route_evenly(meta_model.experts(layout.expert, layout.tensor), experts, group, tile, run_tiles, undo)
        tile_mlps(sections, config, split, undo, on_gpu=device.is_gpu, warn=mesh.warn, run=run_tiles)
        recomputing = recomputers(model, layout.recomputes) if layout.recomputes else {}
        for block in blocks:
            if block in sections:
                # Torch's function modes are not active in a recomputation, so each block enters this one itself.
                wrap_method(block, "forward", partial(_within, kernels), undo, Order.RECOMPUTE)
                if block in recomputing:
                    wrap_method(block, "forward", recomputing[block], undo, Order.RECOMPUTE)
            after = back if block is blocks[-1] else None
            wrap_method(block, "forward", partial(tracker.around, sections.get(block), after), undo, Order.ENTRY)
        every_token_trains = assuming_all_nonzero()
        for scope in (loss_fn.installed(), every_token_trains, meter):
            undo.enter_context(scope)
        undo.callback(setattr, torch, "autocast", torch.autocast)
        vars(torch)["autocast"] = lambda *_, **__: nullcontext()  # it refuses the meta device, even to be off
        inputs, target = task.meta_batch(size, length, packed=job.data.packed)
        with kernels, split.keeping_logits():
            loss = loss_fn(model(**inputs), target)
        tracker.begin_backward()
        (loss.sum if isinstance(loss, Loss) else loss[0]).backward()
        tracker.enter(front)
    return [front, *(sections[representatives.get(block, block)] for block in blocks), back]


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _within(kernels: Kernels, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with kernels:
        return forward(*args, **kwargs)


class _SectionTracker:
    """Adds the meter's readings to the section in which they were taken."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self.current, self._in_backward = meter, SectionCost(), False
        self._floors = {id(self.current): 0}  # what was live when each began
        self._wrap: Callable[[Tensor], Any] = lambda hidden: hidden

    def enter(self, section: SectionCost) -> None:
        meter, current = self._meter, self.current
        floor = self._floors[id(current)]
        current.peak = max(current.peak, meter.peak - floor)
        if self._in_backward:
            current.backward += meter.seconds
            current.returning = max(current.returning, meter.peak - floor)
        else:
            current.forward, current.kept = current.forward + meter.seconds, meter.live - floor
            current.largest = max(current.largest, meter.largest)
        current.sent.update(meter.sent)
        meter.sent.clear()
        self._floors.setdefault(id(section), meter.live)
        self.current, meter.peak, meter.largest, meter.seconds = section, meter.live, 0, 0.0

    def begin_backward(self) -> None:
        self.enter(self.current)
        self._in_backward = True

    def around(
        self,
        section: SectionCost | None,
        after: SectionCost | None,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        if section is None:
            return self._wrap(hidden)
        before = self.current
        before.output = hidden.nbytes
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.enter(before))
        self.enter(section)
        output = forward(*args, **kwargs)
        if not isinstance(output, Tensor):
            rest = (None,) * (len(output) - 1)
            self._wrap = lambda hidden: (hidden, *rest)
        if after:
            hidden = output if isinstance(output, Tensor) else output[0]
            section.output = hidden.nbytes
            if hidden.requires_grad:
                hidden.register_hook(lambda _: self.enter(section))
            self.enter(after)
        return output
