"""The router loss of a whole batch in plain PyTorch, for a reference that runs one sample at a time.

The samples first run without gradients, and the model's own function gets all their router logits at once. Its gradient
by those logits then enters each sample's backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.finetune.tasks.sft.router import RouterLoss, token_mask
from phalanx.model.router_loss import RouterFunctions

Inputs = dict[str, Tensor]


class RouterReference:
    def __init__(self, model: Any, loss_fn: Callable[[Inputs], Tensor]) -> None:
        self._functions, self._router, self._loss_fn = RouterFunctions(model), RouterLoss(model), loss_fn

    def shares(self, samples: Sequence[Inputs], weights: Sequence[int]) -> Iterator[Tensor]:
        """Yields a scalar for each sample. Their values and their gradients add up to those of the batch's loss."""
        value, gradients = self._of_whole_batch(samples)
        for index, (inputs, weight) in enumerate(zip(samples, weights, strict=True)):
            if not (weight or gradients):
                continue
            loss, logits = self._run(inputs)
            terms = [loss * (weight / sum(weights))] if weight else []
            for layer, by_sample in zip(logits, gradients, strict=False):
                terms.append(((layer - layer.detach()) * by_sample[index]).sum())
            yield sum(terms[1:], terms[0]) + value / len(samples)

    def _run(self, inputs: Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns a sample's loss without the router's, and each layer's router logits."""
        with self._functions.held_back() as calls:
            loss = self._loss_fn(inputs)
        return loss, calls[0].arguments["gate_logits"] if calls else ()

    def _of_whole_batch(self, samples: Sequence[Inputs]) -> tuple[float, list[tuple[Tensor, ...]]]:
        """Returns the weighted router loss, and its gradient by the logits of each layer and sample."""
        with torch.no_grad():
            logits = [self._run(inputs)[1] for inputs in samples] if self._functions.are_switched_on else []
        if not (logits and logits[0]):
            return 0.0, []
        masks = [_mask_of(inputs) for inputs in samples]
        with torch.enable_grad():
            layers = tuple(torch.cat(layer, -2).requires_grad_() for layer in zip(*logits, strict=True))
            loss = self._router.weight * self._router.of_logits(layers, torch.cat(masks)[None])
            gradients = torch.autograd.grad(loss, layers)
        return loss.item(), [gradient.split([len(mask) for mask in masks], -2) for gradient in gradients]


def _mask_of(inputs: Inputs) -> Tensor:
    ids = inputs["input_ids"]
    return (token_mask(inputs["lengths"], ids.shape[-1]) if "lengths" in inputs else torch.ones_like(ids)).flatten()
