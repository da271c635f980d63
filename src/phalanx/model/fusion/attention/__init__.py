"""Causal attention over packed documents, in memory that is linear in the sequence's length."""

from phalanx.model.fusion.attention.documents import DocumentMask
from phalanx.model.fusion.attention.operator import causal_attention
from phalanx.model.fusion.attention.transformers_backend import AttentionBackend

__all__ = ["AttentionBackend", "DocumentMask", "causal_attention"]
