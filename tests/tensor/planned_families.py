"""A tiny model of each causal language model family that has a tensor plan of its own."""

from functools import partial

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support import families
from support.models import Case, token_batch
from support.parity import check_parity

HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "head_dim": 16}
# What a shrunk default config lacks or turns off, by the type of the text model.
CHANGES = {
    **dict.fromkeys(("deepseek_v2", "dots1"), EXPERTS),
    **{name: {"head_dim": 32} for name in ("helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron")},
    **{name: {"rotary_dim": 16} for name in ("codegen", "gptj")},
    **{name: SHARING | {"global_head_dim": 32} for name in ("gemma4_text", "gemma4_unified_text")},
    **{name: {"unpadded_vocab_size": 300} for name in ("inkling2_text", "inkling2_loop_text")},
    "bailing_hybrid": HYBRID | {"num_experts_per_token": 2, "num_expert_group": 1, "head_dim": 16},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere": {"use_qk_norm": True},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {
        "shared_experts_intermediate_size": 64,
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 4),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank"), 32),
    },
    "ergo": {"hidden_size": 32},
    "gemma3n_text": SHARING | {"intermediate_size": 64},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID | {"num_experts_per_token": 2, "linear_num_heads": 2, "linear_head_dim": 16},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": INDEXER | {"indexer_head_dim": 32, "head_dim": 32},
}
TOWERS = {
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 128, "adapter_out_dim": 128, "mlp_layer_types": ["dense"] * 4},
        "audio_config": {"adapter_input_size": 128, "adapter_output_size": 128},
    },
    "phi4_multimodal": {
        "audio_config": {
            "num_blocks": 1,
            "nemo_conv_channels": 8,
            "depthwise_separable_out_channel": 128,
            "ext_pw_out_channel": 128,
        }
    },
}
# Draft models take their target's hidden states, and Gemma 3n's vision tower needs timm.
NEEDS_OTHER_INPUTS = {"gemma4_assistant", "gemma4_unified_assistant", "gemma3n"}
# Between them, these have each thing that a plan can say or overlook.
SAMPLE = ["apertus", "sarvam_moe", "gpt_oss", "cohere", "deepseek_v3", "hy_v4", "minicpm5_moe", "beam"]


def planned_families():
    def has_plan(family):
        kind = transformers.CONFIG_MAPPING[family]
        return bool(kind.base_model_tp_plan) or (
            "text_config" in kind.sub_configs and bool(getattr(kind().text_config, "base_model_tp_plan", None))
        )

    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name in NEEDS_OTHER_INPUTS or has_plan(name)]


def tiny_config(family, key_value_heads):
    """Returns a config with four query heads. Latent attention keeps four key-value heads, as it must."""
    default = transformers.AutoConfig.for_model(family)
    changes = families.shrunk(default)
    text, settings = changes.get("text_config", changes), (getattr(default, "text_config", None) or default).to_dict()
    if "num_key_value_heads" in settings and "kv_lora_rank" not in settings:
        text["num_key_value_heads"] = max(key_value_heads, 2 if family == "diffllama" else 1)
    text |= CHANGES.get(settings["model_type"], {})
    for tower, more in TOWERS.get(family, {}).items():
        changes[tower] |= more
    return transformers.AutoConfig.for_model(family, **changes)


def build(family, key_value_heads):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, key_value_heads), dtype=torch.float32)
    with torch.no_grad():  # a bias or a sink of zero, or a norm of one, would hide a wrong head
        for parameter in model.float().parameters():
            parameter.add_(0.1 * (parameter.abs().mean() or 1) * torch.randn_like(parameter))
    return model


def uncached_batch(samples, generator):
    inputs, target = token_batch(samples, generator)
    return inputs | {"use_cache": False}, target


def check_families(names, key_value_heads, device="cpu"):
    config = {"precision": "fp32", "tensor": {"size": 2}}
    layout = {"transport": "shm" if device == "cpu" else "torch", "unit": None, "config": config}
    for name in names:
        try:
            check_parity(
                Case(partial(build, name, key_value_heads), uncached_batch), [layout], rows=(3,), device=device
            )
        except Exception as error:
            raise AssertionError(f"{name}: {error}") from error
