"""Recognises the linear layers that torchao has converted to float8, without importing it.

Their weights are ordinary parameters, so ZeRO needs nothing else. But how such a layer rounds may depend on the largest
value in its input, and so on which samples share a micro-batch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from phalanx.model.patching import Order, wrap_method

SPLIT_BATCH = (
    "float8 layers take their scales from each micro-batch of each rank, so results equal those of one process that "
    "accumulates the same micro-batches; torchao's recipe rowwise_with_gw_hp does not depend on how a batch is split"
)


def scales_by_batch(model: nn.Module) -> bool:
    """Whether a layer has a scale that several tokens share: for a whole tensor, or for the weight's gradient."""
    for config in (layer.config for layer in _float8_layers(model)):
        of_tokens = config.cast_config_input, config.cast_config_grad_output
        casts = [cast for cast in of_tokens if cast.scaling_granularity.name == "TENSORWISE"]
        if any(cast.scaling_type.name != "DISABLED" for cast in (*casts, config.cast_config_input_for_grad_weight)):
            return True
    return False


@contextmanager
def without_float8(model: nn.Module) -> Iterator[None]:
    """Runs the layers as plain ones, for an experiment that would take their rounding for a dependence."""
    with ExitStack() as undo:
        for layer in _float8_layers(model):
            wrap_method(layer, "forward", partial(_plain_forward, layer), undo, Order.KERNEL, role="optional")
        yield


def _plain_forward(layer: nn.Linear, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return nn.Linear.forward(layer, *args, **kwargs)


def _float8_layers(model: nn.Module) -> list[Any]:
    kinds = ((module, type(module)) for module in model.modules())
    return [module for module, kind in kinds if kind.__name__ == "Float8Linear" and "torchao." in kind.__module__]
