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

_CONVOLUTION = "causal_conv1d_forward"
_SCANS = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba2_scan_forward")  # [batch, length, ...]


def calls_state_functions(layer: nn.Module) -> bool:
    return _copy_of(type(layer).forward) is not None


def run_with_packed_projections(
    documents: Documents, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Falls back to isolating the whole layer if `forward` is not the plain method, but has another wrapper."""
    if not inspect.ismethod(forward) or (copy := _copy_of(forward.__func__)) is None:
        return run_by_document(documents, forward, args, kwargs)
    return copy(forward.__self__, *args, **kwargs, documents=documents)


@cache
def _copy_of(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    inner = inspect.unwrap(forward)
    ours = {_CONVOLUTION: _convolve, **dict.fromkeys(_SCANS, _scan)}
    used = {name: partial(ours[name], inner.__globals__, name) for name in inner.__code__.co_names if name in ours}
    return with_globals(forward, used) if used else None


def _convolve(
    names: Mapping[str, Any],
    name: str,
    conv: nn.Conv1d,
    hidden: Tensor,
    *args: Any,
    documents: Documents,
    **kwargs: Any,
) -> Tensor:
    """Convolves `hidden` [batch, channels, length] as one sequence, with enough zeros between its documents."""
    gap = (conv.kernel_size[0] - 1) * conv.dilation[0]
    places, tokens = spaced_places(documents, gap, hidden.device), hidden.mT.flatten(0, 1)
    spaced = tokens.new_zeros(len(tokens) + gap * (len(documents.bounds) - 2), tokens.shape[1])
    result = names[name](conv, spaced.index_copy(0, places, tokens)[None].mT, *args, **kwargs)
    return result[0].T.index_select(0, places).unflatten(0, (documents.batch, documents.length)).mT


def _scan(names: Mapping[str, Any], name: str, *args: Any, documents: Documents, **kwargs: Any) -> Any:
    return run_by_document(documents, names[name], args, kwargs)
