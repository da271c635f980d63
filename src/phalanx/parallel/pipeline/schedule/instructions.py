"""The instructions of a program. Ranks are those of one pipeline, and a model that is not split is stage 0."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """All-gathers the stages' parameters, and transmits those that another rank's stage reads. Collective."""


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
    reduce: bool = False  # whether gradients are reduced as soon as they are computed


@dataclass(frozen=True, slots=True)
class WeightBackward:
    """Computes the weight gradients that a split `Backward` deferred."""

    micro_batch: int
    stage: int


@dataclass(frozen=True, slots=True)
class Message:
    """Names what one stage sends another: activations if the target is the later one, and else their gradients."""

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
    """Completes the reduction of gradients, and totals the loss, count and norm. Collective."""


@dataclass(frozen=True, slots=True)
class Update:
    """Applies the optimizer, unless the totals forbid it. Collective."""


Instruction = Share | Forward | Backward | WeightBackward | Transfer | Reduce | Update
Program = tuple[Instruction, ...]
