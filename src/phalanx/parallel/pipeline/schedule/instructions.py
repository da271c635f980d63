"""What a rank can be told to do. Ranks are those of one pipeline, and a model that is not cut is stage 0."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """With all ranks: gathers the stages' parameters, and lends those that another rank's stage reads."""


@dataclass(frozen=True, slots=True)
class Forward:
    """Runs a stage on a micro-batch. The last stage also computes the loss."""

    micro_batch: int
    stage: int = 0


@dataclass(frozen=True, slots=True)
class Backward:
    """Backpropagates a micro-batch through a stage."""

    micro_batch: int
    stage: int = 0
    split: bool = False  # whether it leaves the weights' gradients to a `WeightBackward`
    reduce: bool = False  # whether gradients leave for their owners as they appear


@dataclass(frozen=True, slots=True)
class WeightBackward:
    """The second half of a split `Backward`."""

    micro_batch: int
    stage: int


@dataclass(frozen=True, slots=True)
class Message:
    """What one stage gives another: values if the target is the later one, and else their gradients."""

    micro_batch: int
    source: int
    target: int


@dataclass(frozen=True, slots=True)
class Transfer:
    """Sends, receives or both, as one batch. It may block until `peer` is at the opposite transfer."""

    peer: int
    send: Message | None = None
    receive: Message | None = None


@dataclass(frozen=True, slots=True)
class Reduce:
    """With all ranks: completes the reduction of gradients, and totals the loss, count and norm."""


@dataclass(frozen=True, slots=True)
class Update:
    """With all ranks: applies the optimizer, unless the totals forbid it."""


Instruction = Share | Forward | Backward | WeightBackward | Transfer | Reduce | Update
Program = tuple[Instruction, ...]
