"""The DPO loss of a collated batch, with its rewards, margin and accuracy under TRL's names."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from phalanx.finetune.tasks.dpo.head import AnswerPairs, pair_head_loss
from phalanx.finetune.tasks.dpo.sharing import OFFSETS, share_prompts
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.loss import CausalLMLoss, labelled_positions
from phalanx.model.patching import Order, wrap_method
from phalanx.model.results import Loss
from phalanx.model.router_loss import SWITCH, is_counting
from phalanx.parallel.head import head_inputs
from phalanx.runtime.device import host_copy_of, upload

CHOSEN_DRIFT = "logps/chosen_change_per_token"
_RATE = re.compile("dropout|pdrop|layerdrop|jitter")  # in the name of a probability


class DPOLoss(CausalLMLoss):
    """A `loss_fn` for the engine, valid inside `installed()`. It is a mean over pairs."""

    def __init__(self, model: Any, options: LossOptions, beta: float) -> None:
        super().__init__(model, options)
        self._beta = beta

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), ExitStack() as undo:
            _disable_dropout(self._model, undo)
            has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in self._model.modules())
            shares = self._options.share_prompts and not has_dropout and share_prompts(self._model, undo)
            wrap_method(self._model, "forward", partial(_unpack_inputs, shares), undo, Order.ENTRY)
            yield

    def __call__(self, output: Any, target: Mapping[str, Tensor]) -> Loss:
        positions = labelled_positions(target["labels"])
        labels, device = target["labels"].flatten()[positions], positions.device
        lengths = _on_host(target["answer_lengths"]).flatten()
        answers = lengths.nonzero()[:, 0]
        lengths = lengths[answers]
        if is_counting.get():
            return self._router_loss_alone(len(answers) // 2, output, target)
        if is_scoring := "digests" in target:
            reference = torch.zeros(len(answers), dtype=torch.float64, device=device)
        else:
            reference = target["reference"].flatten()[upload(answers, device)]
        pairs = AnswerPairs(lengths.tolist(), upload(torch.repeat_interleave(lengths), device), reference, self._beta)

        if (rows := self._take_hidden(positions)) is not None:
            total, log_probs = pair_head_loss(head_inputs(rows.values, **self._head_options()), labels, pairs, rows)
        else:
            logits = output.logits.flatten(0, -2)[positions].float()
            log_probs = pairs.log_probs(cross_entropy(logits, labels, reduction="none"))
            total, log_probs = pairs.loss(log_probs), log_probs.detach()
        count = len(answers) // 2
        if is_scoring:
            digests = _on_host(target["digests"]).flatten()[answers].tolist()
            scores = {str(digest): (score, 1) for digest, score in zip(digests, log_probs.unbind(), strict=True)}
            return Loss(total, count, scores)
        metrics = {name: (values.sum(), count) for name, values in _metrics(pairs, log_probs).items()}
        metrics[CHOSEN_DRIFT] = (log_probs - reference)[0::2].sum(), sum(pairs.lengths[0::2])
        return Loss(self._with_router_loss(total, count, output, target), count, metrics)


def _metrics(pairs: AnswerPairs, log_probs: Tensor) -> dict[str, Tensor]:
    chosen, rejected = pairs.rewards(log_probs).unbind(1)
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": log_probs[0::2],
        "logps/rejected": log_probs[1::2],
    }


def _on_host(tensor: Tensor) -> Tensor:
    copy = host_copy_of(tensor)
    return tensor.cpu() if copy is None else copy


def _unpack_inputs(shares_prompts: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives each document of a batch that is not packed a sequence of its own."""
    kwargs.pop(SWITCH, None)  # it only tells the engine that scores need no router loss
    if not shares_prompts:
        kwargs.pop(OFFSETS, None)
    if (ids := kwargs.get("input_ids")) is not None and ids.dim() == 3:
        kwargs["input_ids"] = ids.flatten(0, 1)
    return forward(*args, **kwargs)


def _disable_dropout(model: nn.Module, undo: ExitStack) -> None:
    """Turns off the model's own dropout, which the reference was scored without. An adapter's was asked for."""
    for name, module in model.named_modules():
        if "lora_" in name:
            continue
        rates = [(module, "p")] if isinstance(module, nn.Dropout) else []
        for owner in (module, vars(module).get("config")):
            settings = getattr(owner, "__dict__", {})
            rates += [(owner, key) for key, value in settings.items() if type(value) is float and _RATE.search(key)]
        for owner, key in rates:
            if (rate := getattr(owner, key)) and "lora" not in key:
                undo.callback(setattr, owner, key, rate)
                setattr(owner, key, 0.0)
