"""The engine's settings, and how any settings are read from files and overrides. Nothing here imports torch."""

from phalanx.config.engine import Config, as_config

__all__ = ["Config", "as_config"]
