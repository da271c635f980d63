"""Attention layers that go by a token's place in its sequence, such as Llama 4's, or in its packed document."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from phalanx.model.packing import documents_of, without_isolation
from phalanx.parallel.context.attention import run_attention
from phalanx.parallel.context.cut import Cut
from phalanx.parallel.context.layers import run_whole
from phalanx.parallel.context.rows import as_index


def run_attention_in_place(cut: Cut, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `run_attention`. A layer that a job runs on each document by itself gets whole sequences for that."""
    documents = documents_of(layer)
    is_llama_4 = "attn_temperature_tuning" in vars(layer)
    has_temperature = is_llama_4 and layer.attn_temperature_tuning and not layer.use_rope
    if documents and (not is_llama_4 or (has_temperature and cut.batch > 1)):  # it has one row of temperatures
        return run_whole(cut, layer, forward, *args, **kwargs)
    if not is_llama_4:
        return run_attention(cut, layer, forward, *args, **kwargs)
    places = np.arange(cut.length)[cut.span]
    if documents:
        places -= np.array(documents.bounds)[np.searchsorted(documents.bounds, places, side="right") - 1]
    with without_isolation(layer), _TruePlaces(places if has_temperature else None):
        return run_attention(cut, layer, forward, *args, **kwargs)


class _TruePlaces(TorchFunctionMode):
    """Answers the first `arange` over the rank's tokens with their places."""

    def __init__(self, places: np.ndarray | None) -> None:
        super().__init__()
        self._places = places

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.arange and self._places is not None and tuple(args) == (len(self._places),):
            places, self._places = self._places, None
            return as_index(places, kwargs["device"])
        return function(*args, **(kwargs or {}))
