"""`Engine`, and the training step behind it."""

from phalanx.engine.engine import Engine, parts_of

__all__ = ["Engine", "parts_of"]
