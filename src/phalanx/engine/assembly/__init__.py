"""The steps by which an engine is put together. Each takes what earlier ones made, and tells `undo` how to let go."""

from phalanx.engine.assembly.model_wrappers import ModelWrappers
from phalanx.engine.assembly.plan import plan_engine
from phalanx.engine.assembly.steps import activate_shards, build_objective, connect, open_updater, shard
from phalanx.engine.new_parameters import NewParameters

__all__ = [
    "ModelWrappers",
    "NewParameters",
    "activate_shards",
    "build_objective",
    "connect",
    "open_updater",
    "plan_engine",
    "shard",
]
