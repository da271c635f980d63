"""DPO as a `Task`. The model, its probes and the counting of tokens are those of supervised fine-tuning."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.packing import Collated, PackedSequence, PackedSequences
from phalanx.finetune.data.store import Examples
from phalanx.finetune.tasks.dpo.batches import collate_pairs, meta_pairs
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.tasks.dpo.loss import CHOSEN_DRIFT, DPOLoss
from phalanx.finetune.tasks.dpo.pairs import PairReader
from phalanx.finetune.tasks.dpo.reference import PlainDPOLoss
from phalanx.finetune.tasks.dpo.sharing import can_share_prompts
from phalanx.finetune.tasks.interface import LossOptions, ProbeResults, ReadFp32
from phalanx.finetune.tasks.scores import ScoreTable
from phalanx.finetune.tasks.sft.task import SFTTask

# The loss sees only the margin, so a model that has unlearned both answers may still have a low one. These are falls in
# the chosen answers' log-probability, in nats a token. The second multiplies their perplexity by 20.
_WORRYING_DROP, _RUINOUS_DROP = 1.5, 3.0


class DPOTask(SFTTask):
    name, documents, chance_loss = "dpo", 2, math.log(2)
    penalty_note = f" (counting what the chosen answers have lost beyond {_RUINOUS_DROP:g} nats a token)"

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

    def penalty(self, metrics: Mapping[str, Any]) -> float:
        return max(_drop(metrics) - _RUINOUS_DROP, 0.0)

    def find_concern(self, metrics: Mapping[str, Any]) -> str | None:
        if (drop := _drop(metrics)) < _WORRYING_DROP:
            return None
        return (
            f"the chosen answers of step {metrics['step']} have lost {drop:.1f} nats of log-probability a token since "
            "the start, so the model may no longer write well; try a lower optimizer.lr, or a higher dpo.beta"
        )


def _drop(metrics: Mapping[str, Any]) -> float:
    return -(metrics.get(CHOSEN_DRIFT) or 0.0)
