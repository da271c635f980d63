"""A tiny model of each family that people tune today, with every kind of layer that the real one has.

Each is saved by the class that its files on the hub name, so several have a vision tower around the language model.
"""

import torch
import transformers
from finetune import tiny

TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
DENSE = {"intermediate_size": 16}
HEAD = {"head_dim": 16}
DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "head_dim": 16}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN_3_5 = {**DELTA_NET, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": M_ROPE}
QWEN_4 = {**QWEN_3_5, "layer_types": ["linear_attention", "indexed_attention"], "hc_count": 2, "hc_lowrank": 8}
QWEN_4 |= {"indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 8}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_MOE |= {"shared_expert_intermediate_size": 16}
N_GRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 200}
N_GRAMS |= {"split_ngram_parts": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
GEMMA = {**DENSE, **HEAD, "global_head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 30.0}
GEMMA |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8, "num_hidden_layers": 4}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "pad_token_id": 319}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_TOWER |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSEEK = {**DENSE, **ROUTED, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
INDEXER = {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 24}  # many heads, or scores of zero would tie
MAMBA_2 = {"ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "chunk_size": 16}
NEMOTRON = {**DENSE, **HEAD, **ROUTED, **MAMBA_2, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 4}
NEMOTRON |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
V4 = {**ROUTED, **INDEXER, "num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 16}
V4 |= {"o_groups": 2, "o_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 3, "sliding_window": 8, "index_topk": 2}
V4 |= {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
V4 |= {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
V4 |= {"mlp_layer_types": ["hash_moe", "moe"]}
JAMBA = {**DENSE, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}

# The type, the language model's settings, and those of a vision tower.
FAMILIES = {
    "qwen3_5": ("qwen3_5", QWEN_3_5 | DENSE, QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_3_5 | QWEN_MOE, QWEN_TOWER),
    "qwen4": ("qwen4", QWEN_4 | DENSE, QWEN_TOWER),
    "qwen4_moe": ("qwen4_moe", QWEN_4 | QWEN_MOE | N_GRAMS, QWEN_TOWER),
    "gemma4": ("gemma4", GEMMA, GEMMA_TOWER),
    "gemma4_moe": ("gemma4", GEMMA | GEMMA_MOE, GEMMA_TOWER),
    "nemotron_h": ("nemotron_h", NEMOTRON, None),
    "gpt_oss": (
        "gpt_oss",
        DENSE | HEAD | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
        None,
    ),
    "glm4": ("glm4", DENSE | HEAD, None),
    "glm4_moe": ("glm4_moe", DEEPSEEK, None),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | LATENT, None),
    "glm_moe_dsa": ("glm_moe_dsa", DEEPSEEK | LATENT | INDEXER | {"indexer_types": ["full", "shared"]}, None),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | LATENT, None),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | LATENT | INDEXER, None),
    "deepseek_v4": ("deepseek_v4", V4, None),
    "mamba": ("mamba", {"state_size": 8}, None),
    "mamba2": ("mamba2", {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 16}, None),
    "jamba": ("jamba", JAMBA, None),
    "lfm2": ("lfm2", DENSE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, None),
    "llama4": ("llama4_text", DENSE | HEAD | {"intermediate_size_mlp": 16, "num_local_experts": 4}, None),
}


def build(family, **changes):
    model_type, text, tower = FAMILIES[family]
    settings, auto = TEXT | text | changes, transformers.AutoModelForCausalLM
    if model_type == "nemotron_h":
        del settings["num_hidden_layers"]  # it counts them itself
    if tower:
        settings, auto = {"text_config": settings, "vision_config": tower}, transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        if parameter.dim() > 1 and not parameter.any():  # a layer that starts at zero would hide what lies behind it
            torch.nn.init.normal_(parameter, std=0.1)
    model.generation_config.eos_token_id = [1, 3]
    return model


def save(folder, family, **changes):
    build(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    """Opens a folder with the class that it names, and requires that it has exactly that class's tensors."""
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model
