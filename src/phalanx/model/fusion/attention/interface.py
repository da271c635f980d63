"""What an attention kernel is given, and the interface that all of them have."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from phalanx.runtime.device import seeded


class Formula(NamedTuple):
    """What an attention call computes, apart from its mask. See `operator.attention`."""

    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    is_eager: bool = False  # whether the model spells it out, and so gives a query that sees no key the mean value


@dataclass(frozen=True)
class AttentionInputs:
    query: Tensor  # [batch, heads, length, width]
    key: Tensor  # [batch, kv heads, length, width]; each kv head serves a group of query heads
    value: Tensor  # like the key
    bounds: list[int]  # as in `DocumentMask`
    cu_seqlens: Tensor
    scale: float
    window: int | None  # None too if no document is longer
    soft_cap: float | None
    dropout: float
    seed: int  # of the dropout

    @property
    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.bounds)]

    @property
    def is_only_causal(self) -> bool:
        return self.window is None and self.soft_cap is None and not self.dropout

    def seeded(self) -> AbstractContextManager[None]:
        return seeded(self.query.device, self.seed) if self.dropout else nullcontext()


@dataclass(frozen=True)
class AttentionOutputs:
    out: Tensor  # with the query's shape
    log_sums: Tensor  # [heads, batch * length]: the log-sum-exp of each query's scores
    rng_state: Tensor | None = None  # FlashAttention's, for its dropout


class AttentionKernel(Protocol):
    def forward(self, problem: AttentionInputs) -> AttentionOutputs: ...

    def backward(self, problem: AttentionInputs, result: AttentionOutputs, grad: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of the query, the key and the value."""


def log_sum_dtype(query: Tensor) -> torch.dtype:
    """Returns float64 on the CPU, whose kernel keeps two floats per query: fp32 would lose one beside a large score."""
    return torch.float64 if query.is_cpu else torch.float32


def to_varlen(tensor: Tensor) -> Tensor:
    """Reshapes [batch, heads, length, width] to [batch * length, heads, width]."""
    return tensor.transpose(1, 2).flatten(0, 1)


def from_varlen(tensor: Tensor, batch: int) -> Tensor:
    """Inverts `to_varlen`."""
    return tensor.unflatten(0, (batch, -1)).transpose(1, 2)
