"""ZeRO: parameters, gradients and master weights in flat buckets, moved in the order of a shared tape."""

from phalanx.zero.activations import open_offloader
from phalanx.zero.admission import check_additions, check_model
from phalanx.zero.custody import Custody
from phalanx.zero.parameters import Blank
from phalanx.zero.player import Player
from phalanx.zero.sharded import ShardedModel
from phalanx.zero.tape import EVAL, NORM, NORM_GRAD, TRAIN

__all__ = [
    "EVAL",
    "NORM",
    "NORM_GRAD",
    "TRAIN",
    "Blank",
    "Custody",
    "Player",
    "ShardedModel",
    "check_additions",
    "check_model",
    "open_offloader",
]
