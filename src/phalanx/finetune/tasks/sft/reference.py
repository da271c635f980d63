"""The loss that a causal language model computes itself when it is given `labels`."""

from typing import Any

import torch
from torch import Tensor

from phalanx.finetune.data.packing import IGNORED, Collated
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.interface import ReferenceTerm
from phalanx.finetune.tasks.sft.router import RouterLoss


class CausalLMReferenceLoss:
    def __init__(self, model: Any) -> None:
        self._model, self._router = model, RouterLoss(model)
        with torch.no_grad():
            output = model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
        self.couples_sequences = isinstance(getattr(output, "aux_loss", None), Tensor)

    def term_of_sample(self, sample: Example) -> ReferenceTerm:
        ids = torch.from_numpy(sample.ids).long()[None]
        return _term({"input_ids": ids, "labels": ids.where(torch.from_numpy(sample.trained), IGNORED)})

    def term_of_micro_batch(self, batch: Collated) -> ReferenceTerm:
        inputs, target = batch
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        return _term({**tensors, **target, "labels": target["labels"].roll(1, dims=1)})  # the model shifts them back

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self._model(**{key: value for key, value in inputs.items() if key != "lengths"}, use_cache=False)
        unpadded = self._router(output, inputs.get("lengths"), inputs["input_ids"].shape[1])
        if unpadded is None:
            return output.loss
        return output.loss + self._router.weight * (unpadded - output.aux_loss)


def _term(inputs: dict[str, Tensor]) -> ReferenceTerm:
    return ReferenceTerm(inputs, int((inputs["labels"][:, 1:] != IGNORED).sum()))
