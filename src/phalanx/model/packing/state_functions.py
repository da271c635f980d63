"""Isolates only the convolution and the scan inside a layer, so that its projections stay one packed matmul each.

transformers' hybrids call both by global names that their families share, and pass their keywords on to them. A copy of
the layer's `forward` finds ours under those names.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from phalanx.model.fusion.overrides import with_globals
from phalanx.model.packing.regrouping import Documents, run_by_document, spaced_places

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")  # [batch, length, heads, ...]
MAMBA_2_SCAN = "mamba2_scan_forward"  # [batch, length, features]
Function = Callable[..., Any]


def calls_state_functions(layer: nn.Module) -> bool:
    return _copy_of(type(layer).forward) is not None


def run_with_packed_projections(
    documents: Documents, forward: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Falls back to isolating the whole layer if `forward` is not the plain method, but has another wrapper."""
    if not inspect.ismethod(forward) or (copy := _copy_of(forward.__func__)) is None:
        return run_by_document(documents, forward, args, kwargs)
    return copy(forward.__self__, *args, **kwargs, documents=documents)


def with_wrapped_functions(forward: Function, wrappers: Mapping[str, Function]) -> Function | None:
    """Returns a copy of `forward` that calls `wrappers[name](original, ...)` in place of each of these globals.

    Returns None if it calls none of them.
    """
    inner = inspect.unwrap(forward)

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return wrappers[name](inner.__globals__[name], *args, **kwargs)

    used = {name: partial(call, name) for name in inner.__code__.co_names if name in wrappers}
    return with_globals(forward, used) if used else None


@cache
def _copy_of(forward: Function) -> Function | None:
    scans = dict.fromkeys((*DELTA_RULES, MAMBA_2_SCAN), _scan)
    return with_wrapped_functions(forward, {CONVOLUTION: convolve_by_document, **scans})


def convolve_by_document(
    convolve: Function, conv: nn.Conv1d, hidden: Tensor, *args: Any, documents: Documents, **kwargs: Any
) -> Tensor:
    """Convolves `hidden` [batch, channels, length] as one sequence, with enough zeros between its documents."""
    gap = (conv.kernel_size[0] - 1) * conv.dilation[0]
    places, tokens = spaced_places(documents, gap, hidden.device), hidden.mT.flatten(0, 1)
    spaced = tokens.new_zeros(len(tokens) + gap * (len(documents.bounds) - 2), tokens.shape[1])
    result = convolve(conv, spaced.index_copy(0, places, tokens)[None].mT, *args, **kwargs)
    return result[0].T.index_select(0, places).unflatten(0, (documents.batch, documents.length)).mT


def _scan(scan: Function, *args: Any, documents: Documents, **kwargs: Any) -> Any:
    return run_by_document(documents, scan, args, kwargs)
