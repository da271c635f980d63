"""The instructions of a program. Ranks are those of one pipeline, and a model that is not split is stage 0."""

from dataclasses import dataclass, field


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


Compute = Forward | Backward | WeightBackward


@dataclass(frozen=True, slots=True)
class Meet:
    """Stands for the all-to-alls inside a computation, in which an expert or context group's ranks wait for each other.

    Those ranks are at the same place in different pipelines.
    """

    work: Compute
    only_serves: bool = field(default=False, compare=False)  # this pipeline lacks the micro-batch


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


Instruction = Share | Compute | Meet | Transfer | Reduce | Update
Program = tuple[Instruction, ...]
