"""ZeRO: parameters, gradients and master weights in flat buckets, sharded over the data-parallel ranks.

`reducer.py` reduces the gradients, `gatherer.py` all-gathers the weights, and `scheduler.py` orders their collectives.
"""

from phalanx.parallel.zero.activation_offload import open_offloader
from phalanx.parallel.zero.parameters import UninitializedShard
from phalanx.parallel.zero.registry import ParamRegistry
from phalanx.parallel.zero.schedule import EVAL, NORM, NORM_GRAD, TRAIN
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.parallel.zero.sharded import ShardedModel
from phalanx.parallel.zero.validation import check_additions, check_model

__all__ = [
    "EVAL",
    "NORM",
    "NORM_GRAD",
    "TRAIN",
    "CollectiveScheduler",
    "ParamRegistry",
    "ShardedModel",
    "UninitializedShard",
    "check_additions",
    "check_model",
    "open_offloader",
]
