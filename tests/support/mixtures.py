"""Small mixtures of experts. They have five experts, which no group of ranks shares evenly."""

from functools import partial

import peft
import torch
import transformers

from support.models import VOCABULARY, Case

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.15,
    "use_cache": False,
}


def mixture(family="qwen3_moe", **changes):
    sizes = {"num_experts": 5, "moe_intermediate_size": 8} if family == "qwen3_moe" else {"num_local_experts": 5}
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **sizes, **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def adapted(family="qwen3_moe", modules=("q_proj",), **changes):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=list(modules), target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(mixture(family, **changes), config)


def text(batch_size, generator, length=7):
    ids = torch.randint(VOCABULARY, (batch_size, length), generator=generator)
    return {"input_ids": ids, "labels": ids}, None


QWEN = Case(mixture, text)
GPT_OSS = Case(partial(mixture, "gpt_oss"), text)  # its experts have biases, a gate of their own and transposed weights
LORA = Case(adapted, text)
