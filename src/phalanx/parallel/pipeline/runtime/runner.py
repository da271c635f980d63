"""One run of a rank's program, from its first forward to its last transfer.

Invariant: after an error that it can outlast, the rank still makes every transfer, with nothing in it. So a fault ends
the run on all ranks, and none is left waiting.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from phalanx.distributed import forbid_collectives
from phalanx.errors import ElsewhereError, Error, UsageError
from phalanx.parallel.pipeline.replay.dataflow import Dataflow, Findings
from phalanx.parallel.pipeline.replay.rng import python_seeded
from phalanx.parallel.pipeline.replay.split_backward import SplitBackward, WeightGradient
from phalanx.parallel.pipeline.replay.stage_forward import StageForward
from phalanx.parallel.pipeline.replay.stage_states import StageStates, View
from phalanx.parallel.pipeline.replay.staged_model import StagedModel
from phalanx.parallel.pipeline.replay.values import PlaceholderError, StageMessage
from phalanx.parallel.pipeline.runtime.p2p import P2P
from phalanx.parallel.pipeline.schedule import (
    Backward,
    Compute,
    Forward,
    Message,
    Program,
    StageGraph,
    Transfer,
    WeightBackward,
    describe,
    interpret,
)
from phalanx.parallel.zero import ShardedModel
from phalanx.runtime.device import seeded


@dataclass(frozen=True)
class MicroBatchWork:
    """What a call of the engine wants done with each micro-batch."""

    work: Callable[[int, Callable[..., Any], bool], Any]  # micro-batch, what stands for the model, copy the inputs?
    seed: int
    device: torch.device
    factor: float | None  # in training, `work` gives a term, whose sum times this is backpropagated

    @contextmanager
    def running(self, index: int, stage: int) -> Iterator[None]:
        """Stages replay each other's torch calls, but each makes Python's draws for itself."""
        dice = python_seeded(hash((self.seed, index)))
        with seeded(self.device, hash((self.seed, index, stage))), dice, forbid_collectives("a pipeline stage"):
            yield


@dataclass(frozen=True)
class StageContext:
    staged: StagedModel
    dataflow: Dataflow
    timelines: StageStates
    split_backward: SplitBackward
    zero: ShardedModel
    links: P2P
    rank: int
    in_tensor_group: bool

    def can_outlast(self, error: Exception) -> bool:
        """Not if a group has failed, nor if the rest of a tensor group may be waiting for this rank inside a layer."""
        return not (error.is_secondary if isinstance(error, Error) else self.in_tensor_group)


@dataclass(frozen=True)
class StageFailure:
    error: Exception
    micro_batch: int
    stage: int | None  # None if all ranks found it


@dataclass
class _Live:
    """A micro-batch in a stage, between its forward and its backward."""

    gradients: dict[str, Tensor]  # of what it received; backward fills this
    writers: dict[str, int]
    state: View
    edges: dict[str, GradientEdge] = field(default_factory=dict)  # of what it sent
    loss: Tensor | None = None


class ScheduleRunner:
    """The interpreter's worker for the stages of one rank."""

    has_stages = True

    def __init__(self, parts: StageContext, flow: StageGraph, task: MicroBatchWork) -> None:
        self._parts, self._flow, self._task = parts, flow, task
        self._mail: dict[Message, Any] = {}
        self._live: dict[tuple[int, int], _Live] = {}
        self._products: dict[tuple[int, int], list[WeightGradient]] = {}
        self.has_failed = False
        self.results: dict[int, Any] = {}  # on the rank of the last stage
        self.fault: StageFailure | None = None
        self.findings = {stage: Findings(stage) for stage in flow.stages_of(parts.rank)}  # that no survey made

    def run(self, program: Program) -> None:
        interpret(program, self)
        self._parts.links.finish()

    def compute(self, instruction: Compute) -> None:
        try:
            self._compute(instruction)
        except Exception as error:
            if not self._parts.can_outlast(error):
                raise
            self.fault, self.has_failed = StageFailure(error, instruction.micro_batch, instruction.stage), True
            if isinstance(error, PlaceholderError) and 0 <= error.route[1] < instruction.stage:
                self.findings[instruction.stage].values.append(error.route)
            for held in (self._mail, self._live, self._products):
                held.clear()

    def _compute(self, instruction: Compute) -> None:
        match instruction:
            case Forward(index, stage):
                self._forward(index, stage)
            case Backward(index, stage, split):
                self._backward(index, stage, split)
            case WeightBackward(index, stage):
                with self._parts.zero.collecting(reduce=False):
                    products = self._products.pop((index, stage))
                    while products:
                        self._parts.zero.reducer.add_product(*products.pop())

    def transfer(self, transfer: Transfer) -> None:
        links, send, receive = self._parts.links, transfer.send, transfer.receive
        packed = None if send is None else links.pack(None) if self.has_failed else self._mail.pop(send)
        value = links.transfer(transfer.peer, packed, receive is not None, describe(transfer))
        if receive:
            self._mail[receive] = value
            self.has_failed |= value is None

    def _post(self, message: Message, value: Any) -> None:
        if self._flow.ranks[message.target] != self._parts.rank:
            value = self._parts.links.pack(value)
        elif isinstance(value, StageMessage):  # the reader may change them in place
            value = replace(value, values={name: tensor.detach().clone() for name, tensor in value.values.items()})
        self._mail[message] = value

    def _forward(self, index: int, stage: int) -> None:
        parts, task = self._parts, self._task
        payloads = {source: self._mail.pop(Message(index, source, stage)) for source in self._flow.sources(stage)}
        stage_forward = StageForward(parts.staged.setting, stage, payloads)
        versions = parts.staged.buffer_versions()
        with parts.timelines.forward(stage) as state, task.running(index, stage), parts.zero.saving_activations():
            result = parts.staged.run(
                stage_forward, lambda model: task.work(index, model, parts.dataflow.writes_inputs)
            )
        stage_forward.values.require_no_stale_alias(stage_forward.page)
        written = (name for name, now in parts.staged.buffer_versions().items() if versions.get(name) != now)
        self.findings[stage].written += [name for name in written if parts.dataflow.writers.get(name) != stage]
        writers = {name: stage_forward.values.writer(name) for name in stage_forward.values.received}
        live = _Live(stage_forward.values.gradients, writers, state)
        for target in self._flow.targets(stage):
            wanted = parts.dataflow.routes.get((stage, target), ())
            values = {name: stage_forward.products[name] for name in wanted if name in stage_forward.products}
            edges = {n: get_gradient_edge(t) for n, t in values.items() if t.requires_grad and task.factor is not None}
            live.edges |= edges
            self._post(
                Message(index, stage, target),
                StageMessage(values, set(edges), stage_forward.pages * (target == stage + 1)),
            )
        if stage + 1 == self._flow.stages:
            if task.factor is not None:
                live.loss, result = result.sum * task.factor, replace(result, sum=result.sum.detach())
            self.results[index] = result
        if task.factor is not None:
            self._live[index, stage] = live

    def _backward(self, index: int, stage: int, split: bool) -> None:
        live, zero, split_backward = self._live.pop((index, stage)), self._parts.zero, self._parts.split_backward
        roots: list[tuple[Any, Tensor | None]] = []
        for target in self._flow.targets(stage):
            roots += [(live.edges[name], grad) for name, grad in self._mail.pop(Message(index, target, stage)).items()]
        if live.loss is not None and live.loss.requires_grad:
            roots.append((live.loss, None))
        if split:
            split_backward.take = self._products.setdefault((index, stage), []).append
        else:
            split_backward.take = lambda product: zero.reducer.add_product(*product)
        try:
            with zero.collecting(reduce=False), self._parts.timelines.backward(live.state):
                if roots:
                    torch.autograd.backward(*zip(*roots, strict=True))
        except ElsewhereError as error:
            raise UsageError(
                f"the model cannot be cut here, since a backward pass reaches across the cut, as it does if a "
                f"checkpoint holds the cut ({error}); cut elsewhere, or set activation_checkpointing in the config"
            ) from error
        finally:
            split_backward.take = None
        for source in self._flow.sources(stage):
            gradients = {name: grad for name, grad in live.gradients.items() if live.writers[name] == source}
            self._post(Message(index, stage, source), gradients)
