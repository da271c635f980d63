"""Runs PyTorch Lightning on the engine. Only the names in `__all__` are public."""

from phalanx.integrations.lightning.strategy import PhalanxStrategy

__all__ = ["PhalanxStrategy"]
