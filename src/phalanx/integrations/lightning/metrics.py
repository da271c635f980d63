"""Synchronizes torchmetrics over the data ranks, which may have seen different numbers of samples.

Left alone, a metric would count the samples of a tensor group once for each of its ranks, and one that keeps a list
entry for each sample would wait for ever on the rank that has the most.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from phalanx.integrations.lightning.ranks import Ranks
from phalanx.model.patching import Order, wrap_method

_CALL = "a metric's compute()"
_PADDING = torch.empty(0, device="cpu")


def metrics_of(trainer: Trainer) -> Iterator[Metric]:
    """Yields the metrics of the module and of its callbacks."""
    attributes = (value for callback in trainer.callbacks for value in vars(callback).values())  # type: ignore[attr-defined]
    owners = [trainer.lightning_module, *(value for value in attributes if isinstance(value, nn.Module))]
    modules = (module for owner in owners for module in owner.modules())
    yield from {id(module): module for module in modules if isinstance(module, Metric)}.values()


def synchronize_over(ranks: Ranks, metric: Metric, undo: ExitStack) -> None:
    if metric.dist_sync_fn is None and metric.process_group is None:
        wrap_method(metric, "_sync_dist", partial(_sync, ranks, metric), undo, Order.ENTRY, role="optional")


def _sync(ranks: Ranks, metric: Metric, sync: Callable[..., None], /, *_: Any, **__: Any) -> None:
    """Pads the list states that are gathered entry by entry. The metric has kept a copy of its own state."""
    lists = [name for name, state in metric.metric_state.items() if isinstance(state, list)]
    lists = [name for name in lists if getattr(metric._reductions[name], "__name__", "") != "dim_zero_cat"]
    if lists:
        by_rank = ranks.gather(_CALL, [len(getattr(metric, name)) for name in lists])
        for name, *lengths in zip(lists, *by_rank, strict=True):
            own = getattr(metric, name)
            setattr(metric, name, [*own, *[_PADDING] * (max(lengths) - len(own))])
    sync(partial(_gather, ranks, metric))


def _gather(ranks: Ranks, metric: Metric, tensor: Tensor, group: Any = None) -> list[Tensor]:
    parts = ranks.gather(_CALL, None if tensor is _PADDING else tensor)
    filled = next((part for part in parts if part.numel()), None)
    if filled is not None:  # a rank without samples does not know the type
        parts = [part if part.numel() else part.to(filled.dtype) for part in parts]
    return [part.to(metric.device if tensor is _PADDING else tensor.device) for part in parts]
