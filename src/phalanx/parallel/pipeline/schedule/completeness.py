"""Checks that a rank does all of its work, once, and only when it has the inputs.

One rank's program is enough to decide that, given that every receive meets its send.
"""

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Forward,
    Instruction,
    Message,
    Program,
    Reduce,
    Share,
    Transfer,
    Update,
    WeightBackward,
)
from phalanx.parallel.pipeline.schedule.stage_graph import StageGraph

_Work = type[Forward] | type[Backward] | type[WeightBackward]


def check_dataflow(program: Program, rank: int, graph: StageGraph, micro_batches: int) -> None:
    training = program[-1:] == (Update(),)
    ending = (Reduce(), Update()) if training else (Reduce(),)
    if program[:1] != (Share(),) or program[-len(ending) :] != ending:
        raise ProgramError(f'rank {rank} must begin with "share", and end with "reduce" and at most an "update"')
    state = _RankState(rank, graph, micro_batches, training)
    for instruction in program[1 : -len(ending)]:
        if problem := state.enter(instruction):
            raise ProgramError(f'rank {rank} reaches "{describe(instruction)}", but {problem}')
    if left := state.left_over():
        raise ProgramError(f'rank {rank} reaches "reduce" without the {left}')


class _RankState:
    """Tracks a rank's messages and remaining work. Messages are kept as tuples, which hash several times faster."""

    def __init__(self, rank: int, graph: StageGraph, micro_batches: int, training: bool) -> None:
        self.rank, self.ranks, self.training = rank, graph.ranks, training
        self.neighbours = {stage: (graph.sources(stage), graph.targets(stage)) for stage in graph.stages_of(rank)}
        self.due: dict[tuple[int, int], _Work | None] = {
            (index, stage): Forward for index in range(micro_batches) for stage in self.neighbours
        }
        self.arrived: set[tuple[int, int, int]] = set()
        self.unsent: set[tuple[int, int, int]] = set()

    def enter(self, instruction: Instruction) -> str | None:
        """Returns what is wrong with running the instruction now."""
        if isinstance(instruction, Transfer):
            return self._transfer(instruction)
        if isinstance(instruction, (Forward, Backward, WeightBackward)):
            return self._work(instruction)
        return "only work and transfers belong between the first and last collectives"

    def left_over(self) -> str | None:
        """Describes unfinished work, if any. An unread message leaves its reader due, so it needs no check."""
        for key, kind in self.due.items():
            if kind:
                return describe(kind(*key))
        return f"send of {describe(Message(*min(self.unsent)))}" if self.unsent else None

    def _transfer(self, transfer: Transfer) -> str | None:
        if sent := transfer.send:
            key = sent.micro_batch, sent.source, sent.target
            if key not in self.unsent:
                return "it has no such message to send"
            if self.ranks[sent.target] != transfer.peer:
                return f"stage {sent.target} is not on rank {transfer.peer}"
            self.unsent.remove(key)
        if received := transfer.receive:
            self.arrived.add((received.micro_batch, received.source, received.target))
        return None if sent or received else "a transfer must send or receive"

    def _work(self, work: Forward | Backward | WeightBackward) -> str | None:
        key = index, stage = work.micro_batch, work.stage
        if key not in self.due:
            return "the step has no such micro-batch" if stage in self.neighbours else "it does not hold that stage"
        if (due := self.due[key]) is not type(work):
            return f"the {describe(due(*key))} is due" if due else "that micro-batch has nothing left to do there"

        if isinstance(work, WeightBackward):
            self.due[key] = None
            return None
        if isinstance(work, Forward):
            sources, targets = self.neighbours[stage]
            self.due[key] = Backward if self.training else None
        else:
            targets, sources = self.neighbours[stage]
            self.due[key] = WeightBackward if work.split else None
        for source in sources:
            if (index, source, stage) not in self.arrived:
                return f"{describe(Message(index, source, stage))} has not arrived"
            self.arrived.remove((index, source, stage))
        for target in targets:
            (self.arrived if self.ranks[target] == self.rank else self.unsent).add((index, stage, target))
        return None
