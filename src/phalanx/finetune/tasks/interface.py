"""The interface between a job and its training objective.

The training loop, `--check`, `--preview` and the planner reach the model's class, the encoding of samples, their
collation and the loss only through `Task`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.packing import Collated, PackedSequence, PackedSequences
from phalanx.finetune.data.store import Examples
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.scores import ScoreTable
from phalanx.model.results import Loss
from phalanx.parallel.head import LogitTransform
from phalanx.parallel.tensor import VocabShard

ReadFp32 = Callable[[Any], Tensor]  # returns a parameter's whole value in fp32, however it is sharded


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """How a loss may be computed. None of these changes its value."""

    transform: LogitTransform | None = None  # with one the head is chunked; without, the loss reads the logits
    vocab_shard: VocabShard | None = None  # under tensor parallelism
    compile: bool = False
    fuse: bool = False  # allows our kernels
    on_gpu: bool = False
    sparse_embedding_grads: bool = False
    share_prompts: bool = False  # allows work that several documents have in common to be done once


class ProbeResults(NamedTuple):
    """The short cuts that give a model's own numbers."""

    transform: LogitTransform | None  # None if the head cannot be chunked
    packed: bool
    with_positions: bool  # whether sequences that are not packed get position ids too
    shares_prompts: bool = False


class TaskLoss(Protocol):
    """A `loss_fn` for the engine. The metrics of a `Loss` that it returns are logged with each step."""

    def installed(self) -> AbstractContextManager[None]:
        """Patches the model as the loss needs it. Forward and backward run inside this block."""

    def __call__(self, output: Any, target: Mapping[str, Tensor]) -> tuple[Tensor, int] | Loss: ...


class ReferenceTerm(NamedTuple):
    """A part of a batch that the reference model runs in one forward pass."""

    inputs: dict[str, Tensor]
    weight: int  # the number of things that its loss is a mean over


class ReferenceLoss(Protocol):
    """The loss as plain transformers computes it, which `--check` compares the job with."""

    def term_of_sample(self, sample: Example) -> ReferenceTerm: ...

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        """Runs the model on a term's inputs, and returns the mean loss. The check adds any router loss itself."""


class Task(Protocol):
    """What a job trains a model to do. A subclass gets the defaults below, which suit a loss on single tokens."""

    name: str = "sft"  # as the job's `task` names it
    documents: int = 1  # a sequence holds up to this many times `data.max_length` tokens
    # With a table, the job fills it from its starting weights before the first step; see finetune/scoring.py.
    starting_scores: ScoreTable | None = None

    # The model

    model_class: Any  # one of transformers' auto classes
    peft_task_type: str

    def why_untrainable(self, config: Any) -> str | None:
        """Returns why a model with this config does not suit the task, in words that follow the model's name."""

    # Encoding and collation

    def build_reader(self, data: DataConfig, tokenizer: Any, max_length: int) -> ExampleReader:
        """Returns what encodes the data's samples as tokens."""

    def pack(self, examples: Examples, data: DataConfig, max_length: int) -> PackedSequences:
        """Groups the examples into the sequences that the loader samples."""

    def collate(
        self, sequences: Sequence[PackedSequence], *, packed: bool, with_positions: bool, round_within: int | None
    ) -> Collated:
        """Returns a batch on the CPU. With `round_within`, its width is one of a few sizes up to that length."""

    def count_tokens(self, target: Mapping[str, Tensor]) -> tuple[int, int]:
        """Counts a collated batch's tokens without the padding, and those of them that go through the head."""

    def meta_batch(self, batch_size: int, length: int, *, packed: bool) -> Collated:
        """Returns a batch of full sequences on the meta device, for the planner."""

    # The loss

    def build_loss(self, model: Any, options: LossOptions) -> TaskLoss: ...

    def build_reference_loss(self, model: Any) -> ReferenceLoss: ...

    # The guard

    chance_loss: float | None = None  # that of a model which has learned nothing, if all jobs start from the same
    penalty_note: str = ""  # tells what `penalty` is, in words that follow a loss that includes it

    def penalty(self, metrics: Mapping[str, Any]) -> float:
        """Returns what the guard adds to a batch's loss, for damage to the model that the loss can miss."""
        return 0.0

    def find_concern(self, metrics: Mapping[str, Any]) -> str | None:
        """Returns a warning if a step's metrics hint at damage that is too slight for a penalty."""
        return None

    # Probes

    def probe(self, model: Any, length: int, read_fp32: ReadFp32, *, pack: bool, on_gpu: bool) -> ProbeResults:
        """Runs the model on a few tokens to find its short cuts. Raises `ConfigError` if it cannot be trained."""

    def guess_transform(self, model: Any) -> LogitTransform | None:
        """Returns what `probe` would probably find, for the planner, whose model has no weights."""
