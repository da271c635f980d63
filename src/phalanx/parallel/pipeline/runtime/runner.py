"""Runs a rank's program once, from its first forward to its last transfer.

Invariant: after an error that it can continue from, the rank still makes every transfer, with nothing in it. So a
failure ends the run on all ranks, and none is left waiting.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from phalanx.distributed import forbid_collectives
from phalanx.errors import ElsewhereError, Error, UsageError
from phalanx.parallel.expert import ExpertParallelModel, Progress
from phalanx.parallel.pipeline.replay.dataflow import Dataflow, StageTrace
from phalanx.parallel.pipeline.replay.rng import global_rngs_seeded
from phalanx.parallel.pipeline.replay.split_backward import SplitBackward, WeightGradient
from phalanx.parallel.pipeline.replay.stage_forward import StageForward
from phalanx.parallel.pipeline.replay.stage_states import PythonState, StageStates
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
    """Says what a call of the engine does with each micro-batch."""

    # Takes a micro-batch's index, a function that stands for the model, and whether to copy the inputs.
    work: Callable[[int, Callable[..., Any], bool], Any]
    seed: int
    device: torch.device
    factor: float | None  # in training, `work` returns a term, whose sum times this is backpropagated


@dataclass(frozen=True)
class StageContext:
    """Holds what the stages of one rank need in every run."""

    staged: StagedModel
    dataflow: Dataflow
    states: StageStates
    split_backward: SplitBackward
    zero: ShardedModel
    experts: ExpertParallelModel
    p2p: P2P
    rank: int  # in the pipeline
    in_tensor_group: bool

    @contextmanager
    def running(self, task: MicroBatchWork, index: int, stage: int) -> Iterator[None]:
        """Seeds a stage's forward on a micro-batch.

        Torch's draws are replayed from the log, so each stage has a seed of its own. Python's and NumPy's are repeated
        by each stage, so all have the same.
        """
        uses_global_rng = self.staged.variables.uses_global_rng
        with (
            seeded(task.device, hash((task.seed, index, stage))),
            global_rngs_seeded(hash((task.seed, index))) if uses_global_rng else nullcontext(),
            forbid_collectives("a pipeline stage"),
        ):
            yield

    def can_continue_after(self, error: Exception) -> bool:
        """Returns False if a group has failed, or if the rest of a tensor group may be waiting inside a layer."""
        return not (error.is_secondary if isinstance(error, Error) else self.in_tensor_group)


@dataclass(frozen=True)
class StageFailure:
    error: Exception
    micro_batch: int
    stage: int | None  # None if all ranks found it


@dataclass
class _InFlight:
    """Holds what a stage keeps of a micro-batch between its forward and its backward."""

    gradients: dict[str, Tensor]  # of what it received; backward fills this
    writers: dict[str, int]
    state: PythonState
    edges: dict[str, GradientEdge] = field(default_factory=dict)  # of what it sent
    loss: Tensor | None = None


class ScheduleRunner:
    """Computes and transfers for the stages of one rank, as the interpreter's worker."""

    has_stages = True

    def __init__(self, context: StageContext, graph: StageGraph, task: MicroBatchWork) -> None:
        self._context, self._graph, self._task = context, graph, task
        self._mailbox: dict[Message, Any] = {}
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._weight_gradients: dict[tuple[int, int], list[WeightGradient]] = {}
        self.has_failed = False
        self.results: dict[int, Any] = {}  # on the rank of the last stage
        self.failure: StageFailure | None = None
        self.traces = {stage: StageTrace(stage) for stage in graph.stages_of(context.rank)}  # what tracing had missed

    def run(self, program: Program) -> None:
        interpret(program, self, meet=partial(self._context.experts.serve, Progress.END_OF_OP))
        self._context.p2p.wait_all()

    def compute(self, instruction: Compute) -> None:
        try:
            self._compute(instruction)
        except Exception as error:
            if not self._context.can_continue_after(error):
                raise
            self.failure, self.has_failed = StageFailure(error, instruction.micro_batch, instruction.stage), True
            if isinstance(error, PlaceholderError) and 0 <= error.route[1] < instruction.stage:
                self.traces[instruction.stage].values.append(error.route)
            for held in (self._mailbox, self._in_flight, self._weight_gradients):
                held.clear()

    def _compute(self, instruction: Compute) -> None:
        match instruction:
            case Forward(index, stage):
                self._forward(index, stage)
            case Backward(index, stage, split):
                self._backward(index, stage, split)
            case WeightBackward(index, stage):
                with self._context.zero.collecting(reduce=False):
                    deferred = self._weight_gradients.pop((index, stage))
                    while deferred:
                        self._context.zero.reducer.add_matmul(*deferred.pop(), fuses=self._context.split_backward.fuses)

    def transfer(self, transfer: Transfer) -> None:
        p2p, send, receive = self._context.p2p, transfer.send, transfer.receive
        packed = None
        if send:
            packed = p2p.pack(None) if self.has_failed else self._mailbox.pop(send)
        value = p2p.transfer(transfer.peer, packed, describe(transfer), receives=receive is not None)
        if receive:
            self._mailbox[receive] = value
            self.has_failed |= value is None

    def _post(self, message: Message, value: Any) -> None:
        if self._graph.ranks[message.target] != self._context.rank:
            value = self._context.p2p.pack(value)
        elif isinstance(value, StageMessage):  # the reader may change them in place
            value = replace(value, values={name: tensor.detach().clone() for name, tensor in value.values.items()})
        self._mailbox[message] = value

    def _forward(self, index: int, stage: int) -> None:
        context, task = self._context, self._task
        messages = {source: self._mailbox.pop(Message(index, source, stage)) for source in self._graph.sources(stage)}
        run = StageForward(context.staged.context, stage, messages)
        versions = context.staged.buffer_versions()
        with (
            context.states.forward(stage) as state,
            context.running(task, index, stage),
            context.zero.saving_activations(),
        ):
            result = context.staged.run(run, lambda model: task.work(index, model, context.dataflow.writes_inputs))
        run.values.require_no_stale_alias(run.log)
        written = (name for name, now in context.staged.buffer_versions().items() if versions.get(name) != now)
        self.traces[stage].written += [name for name in written if context.dataflow.writers.get(name) != stage]

        trains = task.factor is not None
        writers = {name: run.values.writer(name) for name in run.values.received}
        in_flight = _InFlight(run.values.gradients, writers, state)
        for target in self._graph.targets(stage):
            wanted = context.dataflow.routes.get((stage, target), ())
            values = {name: run.outputs[name] for name in wanted if name in run.outputs}
            edges = {name: get_gradient_edge(t) for name, t in values.items() if t.requires_grad and trains}
            in_flight.edges |= edges
            logs = run.logs if target == stage + 1 else []
            self._post(Message(index, stage, target), StageMessage(values, set(edges), logs))
        if stage + 1 == self._graph.stages:
            if trains:
                in_flight.loss = result.sum * task.factor
                result = replace(result, sum=result.sum.detach())
            self.results[index] = result
        if trains:
            self._in_flight[index, stage] = in_flight

    def _backward(self, index: int, stage: int, split: bool) -> None:
        in_flight = self._in_flight.pop((index, stage))
        zero, split_backward = self._context.zero, self._context.split_backward
        roots: list[tuple[Any, Tensor | None]] = []
        for target in self._graph.targets(stage):
            received = self._mailbox.pop(Message(index, target, stage))
            roots += [(in_flight.edges[name], grad) for name, grad in received.items()]
        if in_flight.loss is not None and in_flight.loss.requires_grad:
            roots.append((in_flight.loss, None))
        if split:
            split_backward.defer = self._weight_gradients.setdefault((index, stage), []).append
        else:
            split_backward.defer = lambda gradient: zero.reducer.add_matmul(*gradient, fuses=split_backward.fuses)
        try:
            with zero.collecting(reduce=False), self._context.states.backward(in_flight.state):
                if roots:
                    torch.autograd.backward(*zip(*roots, strict=True))
        except ElsewhereError as error:
            raise UsageError(
                "the model cannot be split here, since a backward pass reaches across the split point, as it does if "
                f"a checkpoint holds that point ({error}); split elsewhere, or set activation_checkpointing in the "
                "config"
            ) from error
        finally:
            split_backward.defer = None
        for source in self._graph.sources(stage):
            gradients = {name: grad for name, grad in in_flight.gradients.items() if in_flight.writers[name] == source}
            self._post(Message(index, stage, source), gradients)
