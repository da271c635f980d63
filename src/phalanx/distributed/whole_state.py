"""The optimizer state of a parameter whose optimizer needs whole tensors. One rank holds it, and it is not sharded."""

from dataclasses import dataclass

from phalanx.distributed.layout import Shard

WHOLE_KEY = "whole state"  # the only key in the state of such a parameter's shards


@dataclass
class WholeState:
    owner: int  # among the ranks of the parameter's pipeline stage
    kept: Shard | None  # on that rank, a shard of the whole shape, which has the state but no weights
    has_begun: bool = False  # whether the owner may hold anything; it is the same on all ranks
