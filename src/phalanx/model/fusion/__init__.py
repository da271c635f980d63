"""`fuse_layers`: runs attention, linear layers, RMSNorm, SwiGLU and rotary embeddings on faster, equivalent kernels.

Each kernel is one torch call to the rest of the engine, so ZeRO all-gathers its weights and a pipeline replays it like
any other. A layer or a call that is not recognised runs the model's own code.
"""

from phalanx.model.fusion.attention import DocumentMask, causal_attention
from phalanx.model.fusion.dispatch import has_kernel
from phalanx.model.fusion.embedding import use_sparse_gradients
from phalanx.model.fusion.layers import Fusion, fuse_layers
from phalanx.model.fusion.matmul import matmul_bf16
from phalanx.model.fusion.rotary import rotate
from phalanx.model.fusion.rowwise import cross_entropy_, residual_rms_norm, rms_norm, swiglu

__all__ = [
    "DocumentMask",
    "Fusion",
    "causal_attention",
    "cross_entropy_",
    "fuse_layers",
    "has_kernel",
    "matmul_bf16",
    "residual_rms_norm",
    "rms_norm",
    "rotate",
    "swiglu",
    "use_sparse_gradients",
]
