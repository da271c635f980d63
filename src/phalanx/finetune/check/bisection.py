"""Finds the layer at which a layout's forward pass goes wrong, by bisection on the loss.

A wrong loss spoils every gradient, so they cannot tell. But a layer whose weights are zero adds nothing to the residual
stream, whatever is wrong with it or with what feeds it. So the blocks' layers are given back their weights from the
first on, until the losses differ.
"""

from bisect import bisect_left

import torch
from torch import nn

from phalanx.finetune.check.comparison import losses_agree
from phalanx.finetune.check.measurement import CheckBatch, State
from phalanx.finetune.check.quantized_weights import is_quantized
from phalanx.finetune.check.reference import ExactCrossEntropy, ReferenceModel
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.preparation import PreparedJob
from phalanx.model.blocks import find_blocks


def locate(
    run: PreparedJob, batch: CheckBatch, weights: State, reference: ReferenceModel | None, group: JobGroup
) -> str:
    """Returns a sentence that says where the forward pass goes wrong. Collective; only rank 0 has a `reference`."""
    layers = group.broadcast_result("listing the layers", lambda: reference and _layers(reference.model))

    def differs_with(count: int) -> bool:
        state = weights | {name: torch.zeros_like(weights[name]) for layer in layers[count:] for name in layer}
        run.engine.load_state_dict(state)
        if run.job.engine.quantize != "none" or is_quantized(run.inputs.source.config):
            state = run.engine.full_state_dict()  # a weight that is given back is quantized anew
        loss = run.engine.eval_step(*batch.own).loss

        def compare() -> bool:
            assert reference is not None
            reference.load(state)
            if losses_agree(loss, reference.loss(batch)):
                return False
            with ExactCrossEntropy():
                return not losses_agree(loss, reference.loss(batch))

        return bool(group.broadcast_result("the plain loss", compare))

    if not differs_with(len(layers)):
        return "it agrees in evaluation, with the weights loaded anew, so suspect the last update or the training pass"
    if differs_with(0):
        return "it differs even with the blocks' layers at zero, so suspect the embedding, the head or the loss"
    first = layers[bisect_left(range(len(layers)), True, lo=1, key=differs_with) - 1][0]
    return f"{first} is the first parameter, from the input onwards, with which the loss differs"


def _layers(model: nn.Module) -> list[list[str]]:
    """Lists the parameters of each module in a block that has a matrix. A norm at zero could cut the stream."""
    inside = {module for block in find_blocks(model) for module in block.modules()}
    owners = [(name, module) for name, module in model.named_modules() if module in inside]
    found = [dict(module.named_parameters(name, recurse=False)) for name, module in owners]
    return [list(layer) for layer in found if any(parameter.dim() > 1 for parameter in layer.values())]
