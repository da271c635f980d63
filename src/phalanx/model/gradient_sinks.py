"""Lets a layer's backward compute its weight's gradient straight into the buffer in which that is reduced.

ZeRO leaves a sink on the autograd node of each parameter that trains. A backward that finds one returns None for the
weight, which saves the gradient's own allocation and its copy. The node still runs, with that None.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from phalanx.runtime.torch_private import will_accumulate

KEY = "phalanx gradient sink"  # in a node's metadata
MIN_ELEMENTS = 1 << 18  # to copy a smaller gradient is quicker than to run its layer's backward in Python


class GradientSink(Protocol):
    @property
    def is_open(self) -> bool:
        """Whether the engine's backward is running, and no hook must see the gradient."""

    def add_matmul(self, left: Tensor, right: Tensor, *, deferred: bool = False, others: Sequence[Any] = ()) -> None:
        """Adds `left @ right`. It is `deferred` if the layer's backward has returned, so that the node may have run.

        The rows past those of its own parameter go to the `others`, in their order.
        """


def find_sink(edge: tuple[Any, int]) -> GradientSink | None:
    """Returns the sink at the end of an edge of the graph, if the running backward may use it.

    The edge is one of `ctx.next_functions`. It is followed through nodes that have `is_identity` set, which hand the
    gradient of each output unchanged to the input at the same place.
    """
    node, number = edge
    while getattr(node, "is_identity", False):
        node, number = node.next_functions[number]
    sink = None if node is None or torch.is_grad_enabled() else node.metadata.get(KEY)
    return sink if sink and sink.is_open and will_accumulate(node) else None


def deliver(sinks: Sequence[GradientSink], input_edge: tuple[Any, int], left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the sinks, from the backward of a layer whose input's gradient goes along this edge."""
    add = partial(sinks[0].add_matmul, left, right, others=sinks[1:])
    if not behind_collective(input_edge, partial(add, deferred=True)):
        add()


def behind_collective(edge: tuple[Any, int], work: Callable[[], object]) -> bool:
    """Leaves `work` to the node at the end of an edge, if that node will run it while its collective is in flight."""
    queue = getattr(edge[0], "meanwhile", None)
    if queue is None or torch.is_grad_enabled() or not will_accumulate(edge[0]):
        return False
    queue.append(work)
    return True
