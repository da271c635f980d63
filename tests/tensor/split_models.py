"""Small models whose heads divide by 2 and 4, and whose vocabulary and feed-forward width do not."""

from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from support.models import VOCABULARY, Case, token_batch

SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 4, "num_hidden_layers": 2}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 20}


def causal(family, **overrides):
    config = transformers.AutoConfig.for_model(family, **{**DECODER, "eos_token_id": 0, **overrides})
    return _with_biases(transformers.AutoModelForCausalLM.from_config(config))


def gpt2(**overrides):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 31, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**{"vocab_size": VOCABULARY, **sizes, **dropouts, **overrides})
    return _with_biases(transformers.GPT2LMHeadModel(config))


def bert():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return _with_biases(
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **SIZES, **dropouts))
    )


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    return _with_biases(transformers.ViTForImageClassification(config))


def with_lora(build, **options):
    import peft

    config = peft.LoraConfig(r=3, init_lora_weights=False, **{"target_modules": "all-linear", **options})
    return peft.get_peft_model(build(), config)


def _with_biases(model):
    """A bias of zero could be added once on every rank unnoticed, and small weights hide a wrong head."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def picture_batch(samples, generator):
    pixels = torch.randn(samples, 3, 8, 8, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (samples,), generator=generator)}, None


class Attention(nn.Module):
    """Fused, with grouped queries, a norm on each head, and its counts of heads in attributes."""

    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads = 4, 2
        self.qkv, self.norm, self.out = nn.Linear(12, 24), nn.LayerNorm(3), nn.Linear(12, 12)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (self.n_heads + 2 * self.n_kv_heads, -1)).transpose(1, 2)
        query, key, value = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 1)
        mixed = F.scaled_dot_product_attention(self.norm(query), key, value, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(12, 14), nn.Linear(7, 12)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second, self.mlp = nn.LayerNorm(12), Attention(), nn.LayerNorm(12), Gated()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(VOCABULARY, 12, padding_idx=30), nn.Sequential(Block(), Block())
        self.head = nn.Linear(12, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


HOMEMADE_PLAN = {
    "table": "embedding_rowwise",
    "blocks.*.attention.qkv": "colwise:2,1,1",
    "attention.norm": "replicated_with_grad_allreduce",
    "attention.out": "rowwise",
    "gate_up": "packed_colwise",
    "down": "rowwise",
    "head": "head",
}


def homemade_batch(samples, generator):
    inputs, _ = token_batch(samples, generator)
    return inputs["input_ids"], inputs["labels"]


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1) / 2, labels[:, 1:].flatten())


llama = partial(causal, "llama", num_key_value_heads=4)
HOMEMADE = Case(Homemade, homemade_batch, next_token_loss)
CASES = {
    "llama": Case(llama, token_batch),
    "tied": Case(partial(causal, "llama", tie_word_embeddings=True, attention_bias=True), token_batch),
    "gpt2": Case(gpt2, token_batch),
    "bert": Case(bert, token_batch),
    "vit": Case(vit, picture_batch),
    "qwen3": Case(partial(causal, "qwen3", head_dim=4), token_batch),
    "phi3": Case(partial(causal, "phi3"), token_batch),
    "gemma2": Case(partial(causal, "gemma2", head_dim=4), token_batch),
    "olmo2": Case(partial(causal, "olmo2"), token_batch),
    "gpt_neox": Case(partial(causal, "gpt_neox"), token_batch),
    "mixtral": Case(partial(causal, "mixtral", num_local_experts=4, intermediate_size=24), token_batch),
    "lora": Case(partial(with_lora, llama), token_batch),
    "gpt2 with lora": Case(partial(with_lora, gpt2, fan_in_fan_out=True), token_batch),
}
