"""The steps that build an engine. Each takes what earlier ones made, and registers its clean-up with `undo`."""

from phalanx.engine.assembly.context_check import open_context_check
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
    "open_context_check",
    "open_updater",
    "plan_engine",
    "shard",
]
