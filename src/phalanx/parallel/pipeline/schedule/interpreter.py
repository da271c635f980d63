"""Runs the forwards, backwards and transfers of a rank's program, with or without a pipeline.

`Share`, `Reduce` and `Update` involve all ranks, and are left to the caller, which may repeat what lies between them.
"""

from collections.abc import Callable
from typing import Protocol

from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import Compute, Meet, Program, Transfer
from phalanx.record import recorder


class ProgramWorker(Protocol):
    """Computes and communicates for a rank."""

    has_stages: bool
    has_failed: bool  # if so, only the transfers go on, so that no peer is left waiting

    def compute(self, instruction: Compute) -> None: ...

    def transfer(self, instruction: Transfer) -> None: ...


def interpret(program: Program, worker: ProgramWorker, meet: Callable[[], object] = lambda: None) -> None:
    for instruction in program:
        if isinstance(instruction, Transfer):
            worker.transfer(instruction)
        elif isinstance(instruction, Meet):
            if instruction.only_serves:
                recorder.note("do", describe(instruction))
            meet()
        elif isinstance(instruction, Compute) and not worker.has_failed:
            text = describe(instruction)
            recorder.note("do", text if worker.has_stages else text.removesuffix(" on stage 0"))
            worker.compute(instruction)
