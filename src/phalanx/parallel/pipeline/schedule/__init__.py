"""Compiles a step into a program of instructions for each rank, and verifies it. Nothing here imports torch."""

from phalanx.parallel.pipeline.schedule.errors import ProgramError
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Compute,
    Forward,
    Instruction,
    Meet,
    Message,
    Program,
    Reduce,
    Share,
    Transfer,
    Update,
    WeightBackward,
)
from phalanx.parallel.pipeline.schedule.interpreter import interpret
from phalanx.parallel.pipeline.schedule.orders import SCHEDULES, place_stages
from phalanx.parallel.pipeline.schedule.programs import (
    evaluation,
    fastest,
    in_group,
    pipeline_evaluation,
    pipeline_training,
    training,
)
from phalanx.parallel.pipeline.schedule.simulator import Simulation, peak_activations, simulate
from phalanx.parallel.pipeline.schedule.stage_graph import Costs, StageGraph
from phalanx.parallel.pipeline.schedule.verifier import verify, verify_group

__all__ = [
    "SCHEDULES",
    "Backward",
    "Compute",
    "Costs",
    "Forward",
    "Instruction",
    "Meet",
    "Message",
    "Program",
    "ProgramError",
    "Reduce",
    "Share",
    "Simulation",
    "StageGraph",
    "Transfer",
    "Update",
    "WeightBackward",
    "describe",
    "evaluation",
    "fastest",
    "in_group",
    "interpret",
    "peak_activations",
    "pipeline_evaluation",
    "pipeline_training",
    "place_stages",
    "simulate",
    "training",
    "verify",
    "verify_group",
]
