"""What a dry run has in place of the other ranks, and of work that is too long to run on meta tensors in full."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import even_run
from phalanx.distributed.transports.single_rank import DONE
from phalanx.finetune.planner.hardware import DeviceSpec
from phalanx.finetune.planner.meter import Kernels, Meter
from phalanx.model.fusion.attention import DocumentMask
from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.kept_outputs import keeping_nothing
from phalanx.model.patching import Order, wrap_method
from phalanx.model.tiles import TileFunction, run_in_tiles
from phalanx.parallel.context import Cut, all_to_all
from phalanx.parallel.context.attention import attention
from phalanx.parallel.expert import ExpertPlan
from phalanx.parallel.expert.grouped import Leaves, Pairs, run_experts
from phalanx.parallel.expert.matmul import Groups, Stack
from phalanx.parallel.expert.plan import ExpertLayer
from phalanx.parallel.expert.selection import Selection
from phalanx.parallel.tensor.collectives import copy_to_tp, reduce_from_tp
from phalanx.runtime.torch_private import function_mode_stack

_RING_BUFFERS = 4  # times the queries, keys and values: their gradient in fp32, and the keys and values in flight


class FakeGroup:
    """Takes the place of the first rank's group along an axis, and only counts the bytes that it would send."""

    rank = 0

    def __init__(self, axis: str, size: int, device: DeviceSpec, meter: Meter, length: int = 0) -> None:
        self.size, self._axis, self._length, self._device, self._meter = size, axis, length, device, meter

    def all_reduce(self, tensor: Tensor, **_: Any) -> Any:
        return self.send(2 * tensor.nbytes)

    def all_gather(self, full: Tensor, *_: Any, **__: Any) -> Any:
        return self.send(full.nbytes)

    def reduce_scatter(self, _: Tensor, full: Tensor, *__: Any, **___: Any) -> Any:
        return self.send(full.nbytes)

    def all_to_all(self, _: Tensor, source: Tensor, *__: Any, **___: Any) -> Any:
        return self.send(source.nbytes)

    def exchange(self, _: Any, **__: Any) -> list[int]:
        """Returns the length of each rank's part of the sequence."""
        self._meter.seconds += self._device.latency
        return [even_run(self._length, self.size, rank)[1] for rank in range(self.size)]

    def send(self, size: int) -> Any:
        """Counts `size` bytes that are spread over the group."""
        sent = size * (self.size - 1) / self.size
        self._meter.sent[self._axis] += sent
        self._meter.seconds += sent / self._device.link + self._device.latency * (self.size - 1).bit_length()
        return DONE


def run_few_tiles(
    meter: Meter,
    kernels: Kernels,
    module: nn.Module,
    function: TileFunction,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
) -> Tensor:
    """Runs the first three tiles, which reach the peak. The second is charged for the others too."""
    others, start = sum(sizes[3:]) / sizes[0], meter.spent()

    def charged(number: int, *tiles: Tensor) -> Tensor:
        nonlocal start
        if number == 2:
            meter.repeat(start, others)
        start = meter.spent()
        with nullcontext() if kernels in function_mode_stack() else kernels:  # no mode is active in backward
            return function(number, *tiles)

    return run_in_tiles(module, charged, inputs, sizes[:3])


def attend_across(
    size: int,
    device: DeviceSpec,
    meter: Meter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    formula: Formula,
) -> Tensor:
    """Attends as a context group of `size` ranks does, given one rank's tokens. A ring repeats its team's attention."""
    teams = math.gcd(query.shape[1], size)
    ring, batch, length = size // teams, len(query), query.shape[2] * teams
    group: Any = FakeGroup("context", teams, device, meter)
    mask = DocumentMask.of(range(0, batch * length + 1, length), length, "meta", window=window and -(-window // ring))
    meter.attention_repeats = ring
    with keeping_nothing() if ring > 1 else nullcontext():
        cut = Cut(group, batch, length, "")
        out = unwrap(attention)(query, key, value, mask, formula, cut).transpose(1, 2)  # so that modes see inside it
    if ring > 1:
        steps, pair = FakeGroup("context", ring, device, meter), key.nbytes + value.nbytes
        buffers = _RING_BUFFERS * (query.nbytes + pair)

        def pass_round(passes: int) -> None:
            steps.send(passes * ring * pair)
            meter.peak = max(meter.peak, meter.live + buffers)

        pass_round(1)
        if out.requires_grad:
            out.register_hook(lambda _: pass_round(2))
    return out


def route_evenly(
    plan: ExpertPlan, experts: Any, tensor: Any, tile: int | None, run_tiles: Callable[..., Tensor], undo: ExitStack
) -> None:
    """Gives each layer of experts the tokens that even routing would send it, from the fake groups of both axes."""

    def call(layer: ExpertLayer, _: Callable[..., Tensor], /, hidden: Tensor, *routing: Tensor) -> Tensor:
        if not layer.is_routed:  # it gets all tokens for each expert, and one expert's are not zero
            count = plan.count(layer)
            tokens = hidden[: len(hidden) // count]
            return call_with(layer, tokens, tokens.new_empty(len(tokens), 1)).repeat(count, 1)
        return call_with(layer, hidden, routing[1])

    def call_with(layer: ExpertLayer, hidden: Tensor, scores: Tensor) -> Tensor:
        inputs = [copy_to_tp(each, tensor) if tensor.size > 1 else each for each in (hidden, scores)]
        run = partial(_exchange, plan, layer, experts)
        if tile and len(hidden) > tile:
            sizes = [min(tile, len(hidden) - start) for start in range(0, len(hidden), tile)]
            output = run_tiles(layer.module, lambda _, *tiles: run(*tiles), inputs, sizes)
        else:
            with keeping_nothing():
                output = run(*inputs)
        return reduce_from_tp(output, tensor) if tensor.size > 1 else output

    for layer in plan.layers:
        wrap_method(layer.module, "forward", partial(call, layer), undo, Order.TENSOR_PARALLEL)


def _exchange(plan: ExpertPlan, layer: ExpertLayer, group: Any, hidden: Tensor, scores: Tensor) -> Tensor:
    (tokens, top_k), own = scores.shape, plan.splits[layer.first].shape_of(0)[0]
    share = own / plan.count(layer)
    rows = math.ceil(tokens * group.size * (1 - (1 - share) ** top_k))  # a token goes once to each rank that it needs
    each = math.ceil(tokens * group.size * top_k / plan.count(layer))
    outgoing = Selection(hidden.new_empty(tokens, group.size, dtype=torch.long), group.size, rows)
    selection = Selection(hidden.new_empty(rows, top_k, dtype=torch.long), own, each * own)
    # One group with all the rows takes the same arithmetic and memory, in far fewer calls.
    groups = Groups([each * own, *[0] * (own - 1)], hidden.new_empty(own, dtype=torch.int32))
    counts = [rows, *[0] * (group.size - 1)]
    hidden, scores = (all_to_all(outgoing.expand(part), group, counts, counts, "") for part in (hidden, scores))
    adapters = [name for wrapper in layer.adapters.values() for name in wrapper.r]
    pairs = Pairs(selection, selection.entries, groups)
    output = run_experts(layer, _OwnLeaves(layer), hidden, scores, pairs, dict.fromkeys(adapters))
    return outgoing.collapse(all_to_all(output, group, counts, counts, ""))


class _OwnLeaves(Leaves):
    """Hands the gradients to what the layer holds now, which inside a tile is not its parameters."""

    def __init__(self, layer: ExpertLayer) -> None:
        self._held = dict(zip(layer.parameters, layer.module.parameters(), strict=True))

    def copy(self, parameter: nn.Parameter) -> Tensor:
        return parameter

    def stack(self, parameter: nn.Parameter, *, is_transposed: bool) -> Stack:
        return Stack(self._held[parameter], parameter.detach, is_transposed)
