"""A model's state outside the engine: whole state dicts, and folders that `from_pretrained` opens."""

from phalanx.checkpoint.export import write_model
from phalanx.checkpoint.state import share_buffers, split_state, whole_state

__all__ = ["share_buffers", "split_state", "whole_state", "write_model"]
