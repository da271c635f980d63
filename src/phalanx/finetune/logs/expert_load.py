"""Counts the tokens that each expert gets in a step, to tell how evenly a mixture of experts is loaded.

A layer that runs again, as under activation checkpointing, counts all its tokens again, which leaves the shares alone.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed import Group
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, wrap_method
from phalanx.model.router_loss import in_trial
from phalanx.parallel.pipeline.runtime.tracing import is_tracing

Call = Callable[..., Any]


class ExpertLoad:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._undo = undo = ExitStack()
        self._counts: list[Tensor] = []
        for layer, experts in _layers_of_experts(model):
            self._counts.append(counts := torch.zeros(experts, dtype=torch.int64, device=device))
            in_graph = partial(_in_graph, counts)
            wrap_method(
                layer, "forward", partial(_eagerly, counts), undo, Order.TILE, role="optional", in_graph=in_graph
            )

    def close(self) -> None:
        self._undo.close()

    def clear(self) -> None:
        for counts in self._counts:
            counts.zero_()

    def metrics(self, everyone: Group) -> dict[str, float]:
        """Returns the most and the fewest tokens of any expert since `clear`, over its layer's mean. Collective."""
        if not self._counts:
            return {}
        total = torch.cat(self._counts).cpu()
        everyone.all_reduce(total, what="sum of the experts' loads").wait()
        layers = (layer.double() for layer in total.split([len(counts) for counts in self._counts]))
        shares = [layer / layer.mean() for layer in layers if layer.any()]
        if not shares:
            return {}
        return {"expert_load_max": float(torch.cat(shares).max()), "expert_load_min": float(torch.cat(shares).min())}


def _layers_of_experts(module: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Yields what the model calls with each token's experts, which may be an adapter, and the number of experts."""
    for child in module.children():
        layer: Any = child
        base = layer.get_base_layer() if is_hugging_face(layer, "BaseTunerLayer") else layer
        if type(base).__name__.endswith("Experts") and isinstance(count := getattr(base, "num_experts", None), int):
            yield child, count
        else:
            yield from _layers_of_experts(child)


def _count(counts: Tensor, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    chosen = args[1] if args[1:] else kwargs.get("top_k_index")
    if isinstance(chosen, Tensor) and not chosen.is_floating_point():
        chosen = chosen.flatten().long()
        # A larger number selects no expert, as for LongCat's identity experts.
        counts.scatter_add_(0, chosen.clamp(max=len(counts) - 1), (chosen < len(counts)).long())
    return forward(*args, **kwargs)


def _in_graph(counts: Tensor, forward: Call) -> Call:
    return partial(_count, counts, forward)


def _eagerly(counts: Tensor, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline's tracing run would count one micro-batch twice, and an experiment has other tokens and weights."""
    return forward(*args, **kwargs) if is_tracing.get() or in_trial.get() else _count(counts, forward, *args, **kwargs)
