"""Lends parameters to the stages that read them on other ranks: the value once a step, and the gradient back once."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from phalanx.parallel.pipeline.runtime.p2p import P2P
from phalanx.parallel.zero import ShardedModel


class TransmittedParams(ExitStack):
    """One step's. Every rank of the pipeline makes the same calls."""

    def __init__(self, zero: ShardedModel, links: P2P, rank: int) -> None:
        super().__init__()
        self._zero, self._links, self._rank = zero, links, rank
        self._made: dict[tuple[str, int], nn.Parameter] = {}  # by name and borrower
        self._gradients: dict[nn.Parameter, Tensor] = {}
        self._nodes: list[object] = []  # autograd forgets a node, and its hooks, when nobody holds it
        self.lent: set[nn.Parameter] = set()  # to this rank

    def lend(self, wanted: Iterable[tuple[str, int]]) -> None:
        for name, borrower in sorted(set(wanted) - self._made.keys()):
            self._made[name, borrower] = parameter = self._zero.registry.model.get_parameter(name)
            owner, what = self._zero.holders[parameter][0], f"loan of {name}"
            if self._rank == owner:
                self._links.send(borrower, parameter.detach(), what)
            elif self._rank == borrower:
                self.enter_context(self._zero.registry.lending(parameter, self._links.receive(owner, what)))
                self.lent.add(parameter)
                if parameter.requires_grad and torch.is_grad_enabled():
                    self._nodes.append(node := get_gradient_edge(parameter).node)
                    self.callback(node.register_prehook(partial(self._collect, parameter)).remove)
        self._links.finish()

    def forget_gradients(self) -> None:
        self._gradients.clear()

    def repay(self) -> None:
        for (name, borrower), parameter in sorted(self._made.items(), key=lambda loan: loan[0]):
            owner, what = self._zero.holders[parameter][0], f"gradient of the lent {name}"
            if self._rank == borrower:
                self._links.send(owner, self._gradients.pop(parameter, None), what)
            elif self._rank == owner and (gradient := self._links.receive(borrower, what)) is not None:
                with self._zero.collecting(reduce=False):
                    self._zero.reducer.add(parameter, gradient)
        self._links.finish()

    def _collect(self, parameter: nn.Parameter, grads: tuple[Tensor | None]) -> tuple[None]:
        if (grad := grads[0]) is not None:
            if parameter not in self._gradients:
                dtype = torch.float32 if self._zero.reducer.wide else parameter.dtype
                self._gradients[parameter] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
            self._gradients[parameter].add_(grad)
        return (None,)
