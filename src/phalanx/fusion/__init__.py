"""`fuse_layers`: runs attention, linear layers, norms and gates on faster kernels that compute the same.

Each kernel is one torch call to the rest of the engine, so ZeRO gathers its weights and a pipeline replays it like any
other. A layer or a call that is not recognised runs the model's own code.
"""

from phalanx.fusion.attention import DocumentMask, causal_attention
from phalanx.fusion.calls import is_served
from phalanx.fusion.layers import Fusion, fuse_layers
from phalanx.fusion.lookups import look_up_sparsely
from phalanx.fusion.products import multiply
from phalanx.fusion.rotary import rotate
from phalanx.fusion.rowwise import cross_entropy_, rms_norm, swiglu

__all__ = [
    "DocumentMask",
    "Fusion",
    "causal_attention",
    "cross_entropy_",
    "fuse_layers",
    "is_served",
    "look_up_sparsely",
    "multiply",
    "rms_norm",
    "rotate",
    "swiglu",
]
