"""The loss that a causal language model computes itself when it is given `labels`."""

from typing import Any

import torch
from torch import Tensor

from phalanx.finetune.data.packing import IGNORED
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.interface import ReferenceTerm


class CausalLMReferenceLoss:
    def __init__(self, model: Any) -> None:
        self._model = model

    def term_of_sample(self, sample: Example) -> ReferenceTerm:
        ids = torch.from_numpy(sample.ids).long()[None]
        labels = ids.where(torch.from_numpy(sample.trained), IGNORED)
        return ReferenceTerm({"input_ids": ids, "labels": labels}, int((labels[:, 1:] != IGNORED).sum()))

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._model(**inputs, use_cache=False).loss
