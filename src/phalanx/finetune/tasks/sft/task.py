"""Supervised fine-tuning as a `Task`: next-token cross-entropy on the tokens of the answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.packing import (
    IGNORED,
    Collated,
    PackedSequence,
    PackedSequences,
    collate,
    leave_unpacked,
    pack,
)
from phalanx.finetune.data.store import Examples
from phalanx.finetune.tasks.interface import LossOptions, ProbeResults, ReadFp32, Task
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.finetune.tasks.sft.probes import isolates_documents, probe_head, takes_positions
from phalanx.finetune.tasks.sft.reference import CausalLMReferenceLoss
from phalanx.parallel.head import LogitTransform


class SFTTask(Task):
    model_class = AutoModelForCausalLM
    peft_task_type = "CAUSAL_LM"

    def why_untrainable(self, config: Any) -> str | None:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            return f"is a {config.model_type} model, which is not a causal language model"
        return None

    def build_reader(self, data: DataConfig, tokenizer: Any, max_length: int) -> ExampleReader:
        return ExampleReader(data, tokenizer, max_length)

    def pack(self, examples: Examples, data: DataConfig, max_length: int) -> PackedSequences:
        return pack(examples, max_length, keep_order=not data.shuffle) if data.packed else leave_unpacked(examples)

    def collate(
        self, sequences: Sequence[PackedSequence], *, packed: bool, with_positions: bool, round_within: int | None
    ) -> Collated:
        return collate(sequences, packed, round_within, with_positions=with_positions)

    def count_tokens(self, target: Mapping[str, Tensor]) -> tuple[int, int]:
        return int(target["lengths"].sum()), int((target["labels"] != IGNORED).sum())

    def meta_batch(self, batch_size: int, length: int, *, packed: bool) -> Collated:
        ids = torch.zeros(batch_size, length, dtype=torch.long, device="meta")
        inputs = {"input_ids": ids, "use_cache": False}
        if packed:
            inputs["position_ids"] = ids.clone()
        return inputs, {"labels": ids.clone()}

    def build_loss(self, model: Any, options: LossOptions) -> CausalLMLoss:
        return CausalLMLoss(model, options)

    def build_reference_loss(self, model: Any) -> CausalLMReferenceLoss:
        return CausalLMReferenceLoss(model)

    def probe(self, model: Any, length: int, read_fp32: ReadFp32, *, pack: bool, on_gpu: bool) -> ProbeResults:
        transform = probe_head(model, length, read_fp32)
        packed = pack and isolates_documents(model, length, read_fp32)
        # transformers synchronizes with the GPU to read position ids that it has made itself.
        with_positions = on_gpu and not packed and takes_positions(model, length, read_fp32)
        return ProbeResults(transform, packed, with_positions)

    def guess_transform(self, model: Any) -> LogitTransform | None:
        if type(model.get_output_embeddings()) is not nn.Linear:
            return None
        return LogitTransform(cap=getattr(model.config.get_text_config(), "final_logit_softcapping", None))
