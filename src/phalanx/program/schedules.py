"""Schedules: pure functions from a rank's number of micro-batches to its program."""

from phalanx.program.instructions import Backward, Forward, Instruction, Program, Reduce, Update


def training(micro_batches: int, *, reduce_each: bool) -> Program:
    """One micro-batch at a time. Unless `reduce_each`, gradients add up locally and leave during the last."""
    program: list[Instruction] = []
    for index in range(micro_batches):
        program += [Forward(index), Backward(index, reduce=reduce_each or index == micro_batches - 1)]
    return (*program, Reduce(), Update())


def evaluation(micro_batches: int) -> Program:
    return (*map(Forward, range(micro_batches)), Reduce())
