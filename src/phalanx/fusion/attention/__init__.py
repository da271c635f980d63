"""Causal attention over packed documents, in memory that is linear in the sequence's length."""

from phalanx.fusion.attention.documents import DocumentMask
from phalanx.fusion.attention.operator import causal_attention
from phalanx.fusion.attention.transformers_backend import AttentionBackend

__all__ = ["AttentionBackend", "DocumentMask", "causal_attention"]
