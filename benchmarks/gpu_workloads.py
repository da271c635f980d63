"""The models and batches of the GPU benchmarks. Weights are random, so nothing is downloaded."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from phalanx.finetune.config import LoraConfig
from phalanx.finetune.data.packing import PackedSequence
from phalanx.finetune.data.tokens import Example


def _llama(*, layers: int, hidden: int, intermediate: int, heads: tuple[int, int], vocabulary: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    return {**sizes, "num_attention_heads": heads[0], "num_key_value_heads": heads[1], "vocab_size": vocabulary}


MODELS = {
    "tiny": _llama(layers=2, hidden=64, intermediate=128, heads=(4, 2), vocabulary=256),
    "12M": _llama(layers=4, hidden=512, intermediate=1408, heads=(8, 2), vocabulary=1024),
    "1.1B": _llama(layers=22, hidden=2048, intermediate=5632, heads=(16, 4), vocabulary=32000),
    "8B": _llama(layers=32, hidden=4096, intermediate=14336, heads=(32, 8), vocabulary=128256),
}


@dataclass(frozen=True)
class Workload:
    model: str = "1.1B"
    length: int = 4096
    micro_batch_size: int = 2
    micro_batches: int = 1
    packed: bool = True  # otherwise each sequence is one document
    changing_widths: bool = False
    lora: bool = False

    def tiny(self) -> "Workload":
        return replace(self, model="tiny", length=128, micro_batches=min(self.micro_batches, 2))

    def describe(self) -> str:
        width = f"{self.length // 2:,} to {self.length:,}" if self.changing_widths else f"{self.length:,}"
        batch = f"{self.micro_batches} x {self.micro_batch_size} sequences of {width} tokens a GPU"
        return f"Llama {self.model}{' with LoRA' if self.lora else ''}, {batch}"

    @property
    def lr(self) -> float:
        """High enough for the loss to fall within a few steps, so that a wrong update would show."""
        return 2e-3 if self.model == "tiny" else 1e-4 if self.lora else 1e-5

    def build_model(self, attention: str) -> Any:
        """The same weights in every call, on the GPU. Trained weights are fp32, and frozen ones bf16."""
        torch.manual_seed(0)
        config = LlamaConfig(**MODELS[self.model], max_position_embeddings=self.length, use_cache=False)
        dtype = torch.bfloat16 if self.lora else torch.float32
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
        if not self.lora:
            return model
        import peft  # it takes seconds, which other workloads are spared

        lora = LoraConfig()
        options = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.targets, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    def rows(self, step: int, rank: int) -> list[PackedSequence]:
        """A rank's sequences for a step. Every token is trained, so no contender can skip part of the head."""
        rng, count = np.random.default_rng([step, rank]), self.micro_batch_size * self.micro_batches
        widths = np.full(count, self.length)
        if self.changing_widths:  # packing leaves the sequences of one batch close to each other, but not equal
            widths = rng.integers(self.length // 2, self.length) - rng.integers(self.length // 64, size=count)
        return [[self._document(size, rng) for size in self._sizes(width, rng)] for width in widths]

    def _sizes(self, width: int, rng: np.random.Generator) -> list[int]:
        """Log-normal lengths whose median is a fifth of the sequence length. The last takes the room that is left."""
        sizes: list[int] = []
        while room := width - sum(sizes):
            sizes.append(min(room, 1 + int(self.length / 5 * rng.lognormal(sigma=0.7))) if self.packed else room)
        return sizes

    def _document(self, size: int, rng: np.random.Generator) -> Example:
        """Token frequencies are skewed, which gives the model something to learn."""
        return Example((MODELS[self.model]["vocab_size"] * rng.random(size) ** 6).astype(np.int64), np.arange(size) > 0)

    def flops(self, rows: list[PackedSequence]) -> int:
        """The model FLOPs of forward and backward: 6 a weight and token, 4 if it is frozen, and causal attention."""
        sizes = MODELS[self.model]
        layers, hidden = sizes["num_hidden_layers"], sizes["hidden_size"]
        kv_width = hidden * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
        weights = hidden * (layers * (2 * hidden + 2 * kv_width + 3 * sizes["intermediate_size"]) + sizes["vocab_size"])
        lengths = [len(document) for row in rows for document in row]
        return (4 if self.lora else 6) * weights * sum(lengths) + 6 * layers * hidden * sum(n * n for n in lengths)
