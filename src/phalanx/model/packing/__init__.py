"""Keeps packed documents apart in the layers that an attention mask does not reach, such as DeltaNet and Mamba."""

from phalanx.model.packing.isolation import (
    Isolation,
    documents_of,
    isolate_documents,
    takes_position_ids,
    without_isolation,
)
from phalanx.model.packing.layers import TokenMixers, find_mixers, may_be_padded, may_take_boundaries
from phalanx.model.packing.regrouping import Documents, run_by_document, run_varlen
from phalanx.model.packing.state_functions import calls_state_functions, run_with_packed_projections

__all__ = [
    "Documents",
    "Isolation",
    "TokenMixers",
    "calls_state_functions",
    "documents_of",
    "find_mixers",
    "isolate_documents",
    "may_be_padded",
    "may_take_boundaries",
    "run_by_document",
    "run_varlen",
    "run_with_packed_projections",
    "takes_position_ids",
    "without_isolation",
]
