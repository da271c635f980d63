"""Sends parameters to the stages that read them on other ranks: the value once a step, and the gradient back once."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from phalanx.parallel.pipeline.runtime.p2p import P2P
from phalanx.parallel.zero import ShardedModel


class TransmittedParams(ExitStack):
    """Holds the transmitted parameters for one step. Every rank of the pipeline makes the same calls."""

    def __init__(self, zero: ShardedModel, p2p: P2P, rank: int) -> None:
        super().__init__()
        self._zero, self._p2p, self._rank = zero, p2p, rank
        self._sent: dict[tuple[str, int], nn.Parameter] = {}  # by name and reader
        self._gradients: dict[nn.Parameter, Tensor] = {}
        self._nodes: list[object] = []  # autograd forgets a node, and its hooks, when nobody holds it
        self.received: set[nn.Parameter] = set()

    def send_values(self, wanted: Iterable[tuple[str, int]]) -> None:
        """Sends each named parameter to the given rank, unless this step already has."""
        for name, reader in sorted(set(wanted) - self._sent.keys()):
            self._sent[name, reader] = parameter = self._zero.registry.model.get_parameter(name)
            owner, what = self._zero.holders[parameter][0], f"loan of {name}"
            if self._rank == owner:
                self._p2p.send(reader, parameter.detach(), what)
            elif self._rank == reader:
                self.enter_context(self._zero.registry.lending(parameter, self._p2p.receive(owner, what)))
                self.received.add(parameter)
                if parameter.requires_grad and torch.is_grad_enabled():
                    node = get_gradient_edge(parameter).node
                    self._nodes.append(node)
                    self.callback(node.register_prehook(partial(self._collect, parameter)).remove)
        self._p2p.wait_all()

    def discard_gradients(self) -> None:
        self._gradients.clear()

    def return_gradients(self) -> None:
        """Sends the accumulated gradients to the ranks that own the parameters."""
        for (name, reader), parameter in sorted(self._sent.items(), key=lambda entry: entry[0]):
            owner, what = self._zero.holders[parameter][0], f"gradient of the lent {name}"
            if self._rank == reader:
                self._p2p.send(owner, self._gradients.pop(parameter, None), what)
            elif self._rank == owner and (gradient := self._p2p.receive(reader, what)) is not None:
                with self._zero.collecting(reduce=False):
                    self._zero.reducer.add(parameter, gradient)
        self._p2p.wait_all()

    def _collect(self, parameter: nn.Parameter, grads: tuple[Tensor | None]) -> tuple[None]:
        if (grad := grads[0]) is not None:
            if parameter not in self._gradients:
                dtype = torch.float32 if self._zero.reducer.sums_in_fp32 else parameter.dtype
                self._gradients[parameter] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            self._gradients[parameter].add_(grad)
        return (None,)
