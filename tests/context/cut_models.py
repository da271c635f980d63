"""Small models and batches for context parallelism. Three heads need a ring on two ranks, and four do not."""

from dataclasses import replace
from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from support.mixtures import QWEN
from support.models import VOCABULARY, Case, bert, gpt2, token_batch

SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
TOKENS = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}


def layout(size=2, stage=0, transport="shm", **config):
    config |= {"context": {"size": size}, "precision": "fp32", "zero": {"stage": stage, **config.pop("zero", {})}}
    return {"transport": transport, "config": config}


def causal(family, heads=4, kv_heads=2, attention=None, **overrides):
    options = {**SIZES, **TOKENS, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **overrides}
    config = transformers.AutoConfig.for_model(family, **options)
    return roughened(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def roughened(model):
    """Small weights would hide a wrong position or head."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def with_lora(build):
    config = peft.LoraConfig(r=3, init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(build(), config)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_attention_heads=3, **SIZES)
    return roughened(transformers.ViTForImageClassification(config))


def classifier():
    config = transformers.LlamaConfig(num_attention_heads=2, **SIZES, **TOKENS)
    return roughened(transformers.LlamaForSequenceClassification(config))


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(12), Attention(heads), nn.Linear(12, 12)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x).tanh()


class Homemade(nn.Module):
    """A script's own transformer, with learned positions."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 12), nn.Embedding(16, 12)
        self.blocks, self.head = nn.Sequential(Block(2), Block(3)), nn.Linear(12, VOCABULARY)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))))


class Experts(nn.Module):
    """Calls only the experts that get a token."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(12, 9), nn.ModuleList(nn.Linear(12, 12) for _ in range(9))

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).max(-1)
        output = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            output[chosen == number] = self.experts[number](x[chosen == number])
        return output * scores[..., None]


def with_listed_experts():
    model = Homemade()
    for block in model.blocks:
        block.mlp = Experts()
    return model


def padded_batch(samples, generator):
    """Pads on both sides, so that some ranks have nothing but padding of a sequence."""
    inputs, _ = token_batch(samples, generator)
    starts, ends = (torch.randint(*span, (samples, 1), generator=generator) for span in ((0, 3), (5, 12)))
    mask = (torch.arange(11) >= starts) & (torch.arange(11) < ends)
    labels = inputs["input_ids"].masked_fill(~mask | (torch.arange(11) == starts), -100)
    return {"input_ids": inputs["input_ids"] * mask, "attention_mask": mask.long(), "labels": labels}, None


def packed_batch(samples, generator):
    inputs, _ = token_batch(samples, generator)
    begins = (torch.rand(samples, 11, generator=generator) < 0.25) | (torch.arange(11) == 0)
    begins[:, 7] = True
    positions = torch.arange(11) - (torch.arange(11) * begins).cummax(1).values
    return {**inputs, "position_ids": positions, "use_cache": False}, None


def short_batch(samples, generator):
    """Has two or three tokens, which may be fewer than the ranks."""
    ids = torch.randint(1, VOCABULARY, (samples, 2 + samples % 2), generator=generator)
    return {"input_ids": ids, "labels": ids}, None


def targeted_batch(samples, generator):
    inputs, _ = token_batch(samples, generator)
    return {"input_ids": inputs["input_ids"]}, inputs["labels"]


def bare_batch(samples, generator):
    inputs, target = targeted_batch(samples, generator)
    return inputs["input_ids"], target


def picture_batch(samples, generator):
    pixels = torch.randn(samples, 3, 8, 8, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (samples,), generator=generator)}, None


def classified_batch(samples, generator):
    return {**padded_batch(samples, generator)[0], "labels": torch.randint(2, (samples,), generator=generator)}, None


def shifted_loss(output, labels):
    return F.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)


def masked_loss(output, labels):
    log_probs, mask = output.logits.float().log_softmax(-1), labels != -100
    return -(log_probs.gather(-1, (labels * mask)[..., None])[..., 0] * mask).sum() / mask.sum()


def pooled_loss(output, labels):
    """Mixes the tokens itself, so it needs them all."""
    return F.cross_entropy(output.logits.cumsum(1).mean(1), labels[:, -1])


def flat_loss(logits, labels):
    return F.cross_entropy(logits.view(-1, VOCABULARY), labels.view(-1))


LLAMA, RING = (Case(partial(causal, "llama", *heads), token_batch) for heads in ((4, 2), (3, 1)))
WINDOW = {"attention": "eager", "head_dim": 8, "sliding_window": 4}
GEMMA = partial(causal, "gemma2", attn_logit_softcapping=0.5, query_pre_attn_scalar=2, **WINDOW)
SINKS = partial(causal, "gpt_oss", num_local_experts=3, num_experts_per_tok=2, **WINDOW)
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [2.0, 4.0, 8.0], "rope_theta": 100.0}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
CASES = {
    "llama": LLAMA,
    "one kv head": Case(partial(causal, "qwen3", 4, 1, head_dim=8), token_batch),
    "ring": RING,
    "padded": replace(LLAMA, batch=padded_batch),
    "padded ring": replace(RING, batch=padded_batch),
    "packed": replace(LLAMA, batch=packed_batch),
    "packed ring": replace(RING, batch=packed_batch),
    "short": replace(LLAMA, batch=short_batch),
    "caps and windows": Case(GEMMA, packed_batch),
    "caps in a ring": Case(partial(GEMMA, 3, 1), packed_batch),
    "sinks": Case(SINKS, padded_batch),
    "sinks in a ring": Case(partial(SINKS, 3, 3), token_batch),
    "latent": Case(partial(causal, "deepseek_v3", 3, 3, first_k_dense_replace=2, **LATENT), token_batch),
    # Only the last rank's positions lie beyond the original length.
    "long rope": Case(
        partial(causal, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=8), token_batch
    ),
    "dynamic rope": Case(
        partial(causal, "llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=8),
        token_batch,
    ),
    "gpt2": Case(gpt2, padded_batch),
    "bert": Case(bert, padded_batch),
    "vit": Case(vit, picture_batch),
    "classifier": Case(classifier, classified_batch),
    "lora": Case(partial(with_lora, LLAMA.build), packed_batch),
    "homemade": Case(Homemade, bare_batch, flat_loss),
    "listed experts": Case(with_listed_experts, bare_batch, flat_loss),
    "mixture": QWEN,
    "shifted loss": Case(LLAMA.build, targeted_batch, shifted_loss),
    "masked loss": Case(LLAMA.build, targeted_batch, masked_loss),
    "pooled loss": Case(LLAMA.build, targeted_batch, pooled_loss),
}
