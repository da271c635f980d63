"""A step is a program: plain data that a schedule writes and the executor runs. Nothing here imports torch."""

from phalanx.program.instructions import Backward, Forward, Instruction, Program, Reduce, Update
from phalanx.program.schedules import evaluation, training

__all__ = ["Backward", "Forward", "Instruction", "Program", "Reduce", "Update", "evaluation", "training"]
