"""Collectives along dimension 0 that autograd can differentiate. Each backward sums the ranks' gradients.

The label of an operation names its layer, so that ranks in different layers are detected.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.overrides import wrap_torch_function

from phalanx.distributed import Group


@wrap_torch_function(lambda x, *_: (x,))  # one torch call, which a pipeline can replay
def all_to_all(x: Tensor, group: Group, sent: Sequence[int], received: Sequence[int], label: str) -> Tensor:
    """Sends `sent[r]` consecutive rows to rank r, and returns the `received[r]` rows of each rank in their order."""
    return _AllToAll.apply(x, group, sent, received, label)


def all_gather(x: Tensor, group: Group, counts: Sequence[int], label: str) -> Tensor:
    """Concatenates the ranks' tensors, which have `counts` rows."""
    copies = x.expand(group.size, *x.shape).flatten(0, 1)
    return all_to_all(copies, group, [len(x)] * group.size, counts, label)


def all_reduce(x: Tensor, group: Group, label: str) -> Tensor:
    """Sums a small tensor over the ranks, which all get the same bits."""
    return all_gather(x[None], group, [1] * group.size, label).sum(0)


def _exchange(x: Tensor, group: Group, sent: Sequence[int], received: Sequence[int], what: str) -> Tensor:
    output = x.new_empty(sum(received), *x.shape[1:])
    group.all_to_all(output, x.contiguous(), received, sent, what=what).wait()
    return output


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, sent: Sequence[int], received: Sequence[int], label: str) -> Tensor:
        ctx.inverse = group, received, sent, f"all-to-all for the gradient of {label}"
        return _exchange(x, group, sent, received, f"all-to-all for {label}")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _exchange(grads[0], *ctx.inverse), None, None, None, None
