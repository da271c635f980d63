"""Context parallelism: the ranks of a group each compute one run of every sequence's tokens.

The model's own code sees whole sequences. Only its blocks, and the layers on single tokens around them, get a rank's
run. Every rank computes the whole loss and backpropagates an equal share of it, so the gradient of any value that all
ranks hold is the sum of theirs. ZeRO takes that sum for the parameters.
"""

from phalanx.parallel.context.collectives import all_gather, all_reduce, all_to_all
from phalanx.parallel.context.cut import Cut
from phalanx.parallel.context.model import ContextParallelModel
from phalanx.parallel.context.plan import ContextPlan, plan_context
from phalanx.parallel.context.rows import OwnRows
from phalanx.parallel.context.tensors import CutTensor, make_whole, own_rows

__all__ = [
    "ContextParallelModel",
    "ContextPlan",
    "Cut",
    "CutTensor",
    "OwnRows",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "make_whole",
    "own_rows",
    "plan_context",
]
