"""A model's state outside the engine: checkpoints, whole state dicts, and the folders of `from_pretrained`."""

from phalanx.checkpoint.export import export_model
from phalanx.checkpoint.hf.pretrained import open_weights
from phalanx.checkpoint.saving import Saver
from phalanx.checkpoint.state import share_buffers, split_state, whole_state

__all__ = ["Saver", "export_model", "open_weights", "share_buffers", "split_state", "whole_state"]
