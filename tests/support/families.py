"""A tiny config for any of transformers' model families, made by shrinking the family's default config."""

import torch
import transformers

VOCABULARY = 320
# The most that each key may be.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "hidden_size n_embd d_model out_hidden_size ple_embed_dim embedding_size word_embed_proj_dim "
    "ngram_vocab_size_base",
    64: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size dense_intermediate_size",
    32: "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank hidden_size_per_layer_input",
    16: "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size",
    8: "sliding_window attention_chunk_size",
    4: "num_hidden_layers n_layer num_layers num_attention_heads n_head num_heads num_key_value_heads "
    "linear_num_key_heads linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "mamba_n_heads mamba_num_heads index_n_heads indexer_n_heads split_ngram_parts",
    2: "num_experts_per_tok moe_topk moe_k depth o_groups",
    1: "n_group topk_group n_groups first_k_dense_replace",
}
LIMITS = {key: size for size, keys in SIZES.items() for key in keys.split()}
MOST_PARAMETERS = 20e6


def shrunk(config):
    changes, special_token = {}, VOCABULARY
    for key, value in config.to_dict().items():
        part = getattr(config, key, None) if key.endswith("_config") else None
        if isinstance(part, transformers.PreTrainedConfig):
            changes[key] = shrunk(part)
        elif type(value) is int and value > LIMITS.get(key, value):
            changes[key] = LIMITS[key]
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            changes[key] = special_token = special_token - 1
        elif type(value) is float and ("drop" in key or "jitter" in key):
            changes[key] = 0.0
    return changes


def tiny_config(family):
    return transformers.AutoConfig.for_model(family, **shrunk(transformers.AutoConfig.for_model(family)))


def save_tiny(family, folder):
    """Returns why plain transformers cannot train the family at this size, or else saves a model of it."""
    try:
        config = tiny_config(family)
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                return "it is too large"
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        ids = torch.randint(3, 256, (2, 12))
        (loss := load(folder).train()(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    except Exception as error:
        return repr(error)[:200]
    return None if loss.isfinite() else "its loss is not finite"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
