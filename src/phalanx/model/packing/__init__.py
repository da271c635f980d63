"""Keeps packed documents apart in the layers that an attention mask does not reach, such as DeltaNet and Mamba."""

from phalanx.model.packing.isolation import Isolation, isolate_documents, takes_position_ids
from phalanx.model.packing.layers import TokenMixers, find_mixers, may_be_padded
from phalanx.model.packing.regrouping import Documents, run_by_document, run_varlen

__all__ = [
    "Documents",
    "Isolation",
    "TokenMixers",
    "find_mixers",
    "isolate_documents",
    "may_be_padded",
    "run_by_document",
    "run_varlen",
    "takes_position_ids",
]
