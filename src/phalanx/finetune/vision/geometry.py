"""Positions and attention masks for packed documents with images.

A model computes both from a sequence's image tokens, as if the sequence were one document. So its own functions are
called for each document alone, and their results are put together. That also keeps the `vmap` with which
transformers builds such masks out of `forward`, where a pipeline could not replay it.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText


class DocumentSpan(NamedTuple):
    """A document in its sequence."""

    tokens: slice
    inputs: dict[str, Tensor]  # its ids and token types [1, length], and the tensors of its images


class Geometry:
    def __init__(self, config: Any, token_types: Mapping[str, Tensor]) -> None:
        """`token_types` are those of any prompt with an image."""
        with torch.device("meta"):  # the functions read no weights
            model = AutoModelForImageTextToText.from_config(copy.deepcopy(config), trust_remote_code=False)
        self._config, self._rope_index = model.config, getattr(model.base_model, "get_rope_index", None)
        self._make_masks: Any = getattr(model, "create_masks_for_generate", None)
        self.has_mrope = self._rope_index is not None
        self.rope_inputs = set(inspect.signature(self._rope_index).parameters) if self._rope_index else set()
        # Whether an image's tokens see each other both ways, as in Gemma.
        self.is_bidirectional = False
        if self._make_masks and token_types.keys() & inspect.signature(self._make_masks).parameters.keys():
            masks = self._masks(next(iter(token_types.values())).shape[1], token_types)
            self.is_bidirectional = any(mask.dtype == torch.bool and mask.triu(1).any() for mask in masks.values())

    def positions(self, text: Tensor, documents: Sequence[DocumentSpan]) -> Tensor:
        """Returns M-RoPE's positions [4, 1, width]: the text's, which part the documents, then time, row and column."""
        assert self._rope_index
        positions = text.repeat(4, 1, 1)
        for tokens, inputs in documents:
            positions[1:, :, tokens] = self._rope_index(**{k: v for k, v in inputs.items() if k in self.rope_inputs})[0]
        return positions

    def masks(self, width: int, documents: Sequence[DocumentSpan]) -> dict[str, Tensor]:
        """Returns a mask [1, 1, width, width] for each type of layer. Padding sees only itself."""
        whole: dict[str, Tensor] = {}
        for tokens, inputs in documents:
            types = {key: value for key, value in inputs.items() if key.endswith("token_type_ids")}
            for kind, mask in self._masks(tokens.stop - tokens.start, types).items():
                if kind not in whole:
                    whole[kind] = torch.eye(width, dtype=torch.bool)[None, None]
                whole[kind][..., tokens, tokens] = mask
        return whole

    def _masks(self, length: int, token_types: Mapping[str, Tensor]) -> dict[str, Tensor]:
        masks = self._make_masks(self._config, torch.empty(1, length, 0), None, None, None, **token_types)
        causal = torch.ones(length, length, dtype=torch.bool).tril()  # for which transformers may make no mask
        return (
            {kind: causal if mask is None else mask for kind, mask in masks.items()} if isinstance(masks, dict) else {}
        )
