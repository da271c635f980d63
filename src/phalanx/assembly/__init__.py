"""The steps by which an engine is put together. Each takes what earlier ones made, and tells `undo` how to let go."""

from phalanx.assembly.blueprint import draw_up
from phalanx.assembly.layers import Layers
from phalanx.assembly.new_parameters import NewParameters
from phalanx.assembly.steps import build_objective, connect, hand_over, open_updater, shard

__all__ = ["Layers", "NewParameters", "build_objective", "connect", "draw_up", "hand_over", "open_updater", "shard"]
