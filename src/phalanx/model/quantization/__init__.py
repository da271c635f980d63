"""Frozen weights in 4 or 8 bits: the formats, and the choice of the weights that are stored in them."""

from phalanx.model.quantization.codec import BlockCodec
from phalanx.model.quantization.selection import plan_codecs

__all__ = ["BlockCodec", "plan_codecs"]
