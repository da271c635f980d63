"""DPO as a `Task`. The model, its probes and the counting of tokens are those of supervised fine-tuning."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.packing import Collated, PackedSequence, PackedSequences
from phalanx.finetune.data.store import Examples
from phalanx.finetune.tasks.dpo.batches import collate_pairs, meta_pairs
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.tasks.dpo.loss import DPOLoss
from phalanx.finetune.tasks.dpo.pairs import PairReader
from phalanx.finetune.tasks.dpo.reference import PlainDPOLoss
from phalanx.finetune.tasks.dpo.sharing import can_share_prompts
from phalanx.finetune.tasks.interface import LossOptions, ProbeResults, ReadFp32
from phalanx.finetune.tasks.scores import ScoreTable
from phalanx.finetune.tasks.sft.task import SFTTask

# The chosen answers have collapsed if their cross-entropy has grown by this factor, and by this many nats.
_COLLAPSE_FACTOR, _COLLAPSE_NATS = 3, 30


class DPOTask(SFTTask):
    name, documents, chance_loss = "dpo", 2, math.log(2)

    def __init__(self, config: DPOConfig) -> None:
        self.config = config
        self.starting_scores = self._scores = ScoreTable()

    def build_reader(self, data: DataConfig, tokenizer: Any, max_length: int) -> PairReader:
        return PairReader(data, tokenizer, max_length)

    def pack(self, examples: Examples, data: DataConfig, max_length: int) -> PackedSequences:
        return super().pack(examples, data, self.documents * max_length)

    def collate(
        self, sequences: Sequence[PackedSequence], *, packed: bool, with_positions: bool, round_within: int | None
    ) -> Collated:
        return collate_pairs(sequences, self._scores, packed=packed, round_within=round_within)

    def meta_batch(self, batch_size: int, length: int, *, packed: bool) -> Collated:
        return meta_pairs(batch_size, length, packed=packed)

    def build_loss(self, model: Any, options: LossOptions) -> DPOLoss:
        return DPOLoss(model, options, self.config.beta)

    def build_reference_loss(self, model: Any) -> Any:
        return PlainDPOLoss(model, self._scores, self.config.beta)

    def probe(self, model: Any, length: int, read_fp32: ReadFp32, *, pack: bool, on_gpu: bool) -> ProbeResults:
        found = super().probe(model, length // self.documents, read_fp32, pack=pack, on_gpu=on_gpu)
        return found._replace(shares_prompts=can_share_prompts(model, length // self.documents, read_fp32))

    def find_concern(self, metrics: Mapping[str, Any]) -> str | None:
        """The loss sees only the margin, so it also falls if the model unlearns both answers."""
        log_prob, reward = metrics.get("logps/chosen"), metrics.get("rewards/chosen")
        if log_prob is None or reward is None:
            return None
        reference = log_prob - reward / self.config.beta
        if log_prob > min(_COLLAPSE_FACTOR * reference, reference - _COLLAPSE_NATS):
            return None
        return (
            f"the chosen answers of step {metrics['step']} have a mean log-probability of {log_prob:.0f}, down from "
            f"{reference:.0f} before training, so the model may no longer write well; try a lower optimizer.lr, or a "
            "higher dpo.beta"
        )
