"""What a rank can be told to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Forward:
    """Runs the model and the loss on a micro-batch."""

    micro_batch: int


@dataclass(frozen=True)
class Backward:
    """Backpropagates a micro-batch. With `reduce`, gradients leave for their owners as they appear."""

    micro_batch: int
    reduce: bool


@dataclass(frozen=True)
class Reduce:
    """Waits for all ranks, completes the reduction of gradients, and totals the loss, count and norm."""


@dataclass(frozen=True)
class Update:
    """Applies the optimizer, unless the totals forbid it."""


Instruction = Forward | Backward | Reduce | Update
Program = tuple[Instruction, ...]
