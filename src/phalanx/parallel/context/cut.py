"""How the sequences of one batch are shared among the ranks of a context group."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run
from phalanx.parallel.context.collectives import all_gather, all_to_all
from phalanx.runtime.device import seeded
from phalanx.runtime.torch_private import DisableTorchFunction


@dataclass(frozen=True, eq=False)
class Cut:
    """Rank r has the r-th run of consecutive tokens of every sequence. No run is empty, and nothing is padded."""

    group: Group
    batch: int
    length: int  # of the whole sequences
    label: str  # of the collectives: the block that is running
    _wholes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by the id of a part, which is kept alive

    @property
    def lengths(self) -> list[int]:
        """Each rank's number of tokens. The first ranks may have one more than the others."""
        return [even_run(self.length, self.group.size, rank)[1] for rank in range(self.group.size)]

    @property
    def span(self) -> slice:
        """This rank's tokens."""
        start, length = even_run(self.length, self.group.size, self.group.rank)
        return slice(start, start + length)

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        """Returns a view of this rank's tokens, of a tensor that all ranks have."""
        return whole.narrow(dim, *even_run(self.length, self.group.size, self.group.rank))

    def own_argument(self, whole: Tensor, dim: int) -> Tensor:
        """Like `own`, and lets `whole_argument` undo it."""
        return self.note_argument(self.own(whole, dim), whole)

    def note_argument(self, part: Tensor, whole: Tensor) -> Tensor:
        """Returns `part`, for which `whole_argument` will know the whole."""
        self._wholes[id(part)] = part, whole
        return part

    def whole_argument(self, value: Any) -> Any:
        """Returns an argument of the block, such as its position ids, as it was before the cut. Others stay."""
        return self._wholes[id(value)][1] if id(value) in self._wholes else value

    def gather(self, part: Tensor, dim: int = 1) -> Tensor:
        """All-gathers the ranks' tokens. Collective."""
        return all_gather(part.movedim(dim, 0), self.group, self.lengths, self.label).movedim(0, dim)

    def to_heads(self, part: Tensor, token_dim: int, head_dim: int) -> Tensor:
        """Trades this rank's tokens of all heads for all tokens of its equal share of the heads. Collective."""
        size, dims = self.group.size, (token_dim, head_dim)
        by_rank = part.movedim(dims, (0, -2)).unflatten(-2, (size, -1)).movedim(-3, 0).flatten(0, 1)
        whole = all_to_all(by_rank, self.group, [part.shape[token_dim]] * size, self.lengths, self.label)
        return whole.movedim((0, -2), dims)

    def to_tokens(self, whole: Tensor, token_dim: int, head_dim: int) -> Tensor:
        """Inverts `to_heads`. Collective."""
        size, dims, lengths = self.group.size, (token_dim, head_dim), self.lengths
        rows = all_to_all(
            whole.movedim(dims, (0, -2)), self.group, lengths, [lengths[self.group.rank]] * size, self.label
        )
        return rows.unflatten(0, (size, -1)).movedim(0, -3).flatten(-3, -2).movedim((0, -2), dims)


def own_random_numbers(group: Group, device: torch.device, *, when: bool) -> AbstractContextManager[None]:
    """Gives a rank its own generator for its own tokens.

    It is seeded from the one that the ranks share, which thereby stays in step, and a recomputation draws the same.
    """
    if not when:
        return nullcontext()
    with DisableTorchFunction():
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    return seeded(device, hash((seed, group.rank)))
