"""The DPO loss from a plain model's logits, which `--check` compares the job with.

The reference log-probabilities are those that the job has scored. At the first step they must equal the plain model's
own, so a fault in the layout's forward pass, or in the scoring, shows in the loss and does not cancel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.dpo.batches import collate_pairs
from phalanx.finetune.tasks.interface import ReferenceTerm
from phalanx.finetune.tasks.scores import ScoreTable


class PlainDPOLoss:
    def __init__(self, model: Any, scores: ScoreTable, beta: float) -> None:
        self._model, self._scores, self._beta = model, scores, beta

    def term_of_sample(self, sample: Example) -> ReferenceTerm:
        inputs, target = collate_pairs([[sample]], self._scores, packed=False, round_within=None)
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        return ReferenceTerm(tensors | target, int(target["answer_lengths"].count_nonzero()) // 2)

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        given = {key: inputs[key].flatten(0, -2) for key in ("input_ids", "position_ids") if key in inputs}
        output, labels = self._model(**given, use_cache=False), inputs["labels"].flatten()
        losses = cross_entropy(output.logits.flatten(0, 1), labels, reduction="none")[labels >= 0].double()
        is_answer = inputs["answer_lengths"] > 0
        log_probs = torch.stack([-each.sum() for each in losses.split(inputs["answer_lengths"][is_answer].tolist())])
        log_ratios = log_probs - inputs["reference"][is_answer]
        return -logsigmoid(self._beta * (log_ratios[0::2] - log_ratios[1::2])).mean()
