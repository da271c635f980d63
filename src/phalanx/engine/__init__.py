"""`Engine`, and the training step behind it."""

from phalanx.engine.engine import Engine
from phalanx.engine.internals import EngineInternals

__all__ = ["Engine", "EngineInternals"]
