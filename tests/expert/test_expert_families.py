"""Each of transformers' families with an expert plan equals one process under `expert.size: 2`, or is refused."""

from functools import partial
from importlib import import_module

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import phalanx
from support import families
from support.parity import TOLERANCE, as_users_load_it, start_engine
from support.ranks import run_ranks

CURRENT = ["mixtral", "deepseek_v3", "nemotron_h", "llama4_text", "ergo", "muse_spark_text"]
RATE = 0.5
IDS = torch.randint(3, 256, (3, 12), generator=torch.Generator().manual_seed(0))
GEMMA = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
INKLING = {"unpadded_vocab_size": 320, "head_dim": 16, "swa_head_dim": 16, "rel_extent": 16}
INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8}


def rotary(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}}


# What a default config leaves open, or what does not shrink with it.
CHANGES = {
    "bailing_hybrid": {
        "num_local_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "layer_group_size": 2,
        "num_experts_per_tok": 2,
    },
    "deepseek_ocr2_text": ROUTED | SPARSE,
    "deepseek_v2": ROUTED,
    "diffusion_gemma_text": GEMMA,
    "dots1": ROUTED,
    "dots3_note_text": {"per_layer_config": {}, "layer_types": ["indexed_attention"] * 4, "n_routed_experts": 4},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 8], **rotary(6, 6, 4)},
    "gemma4_text": GEMMA | {"enable_moe_block": True},
    "glm4v_moe_text": rotary(2, 3, 3, partial_rotary_factor=0.5),
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "inkling2_text": INKLING,
    "kimi_linear": {"num_local_experts": 4, "num_experts_per_tok": 2, "linear_num_heads": 2},
    "kolibri1_1": {"index_num_heads": 1, "layer_types": ["sliding_attention"] * 4, "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16, **rotary(6, 5, 5)},
    "qwen3_omni_moe_text": rotary(6, 5, 5),
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2, "head_dim": 64},
    "step3p5": SPARSE | {"sliding_window": 8},
    "unlimited_ocr_text": SPARSE,
}
# The classes of those that no auto class builds.
CLASSES = {
    "deepseek_ocr2_text": "DeepseekOcr2TextModel",
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "ernie4_5_vl_moe_text": "Ernie4_5_VLMoeTextModel",
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "step3p5": "Step3p7TextModel",
    "unlimited_ocr_text": "UnlimitedOcrTextModel",
}


def build(family):
    """Returns the family's language model. That of a multimodal family has no head."""
    kind = CONFIG_MAPPING[family]
    config = kind(**families.shrunk(kind()) | CHANGES.get(family, {}))
    auto = transformers.AutoModelForCausalLM if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else transformers.AutoModel
    make = auto.from_config
    if family in CLASSES:
        make = getattr(
            import_module(kind.__module__.replace("configuration", "modeling")), CLASSES[family]
        )._from_config
    with torch.device("meta"):
        if make(config).num_parameters() > families.MOST_PARAMETERS:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    if family not in CLASSES:
        return as_users_load_it(partial(make, config, dtype=torch.float32)).train()
    model = make(config, dtype=torch.float32)
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        torch.nn.init.normal_(matrix, std=0.02)  # a part that is built alone may leave its experts without values
    return model.train()


def inputs_of(family, ids):
    if family == "qwen3_omni_moe_talker_text":  # it embeds no tokens itself
        return {"inputs_embeds": (ids[..., None] * torch.arange(128)).sin(), "use_cache": False}
    return {"input_ids": ids, "use_cache": False}


def loss_fn(output, ids):
    scores = output.logits if "logits" in output else output.last_hidden_state
    losses = torch.nn.functional.cross_entropy(scores.flatten(0, 1), ids.flatten() % scores.shape[-1], reduction="none")
    return losses.sum(), len(losses)


def plain_step(family, *, exact=False):
    model = build(family)
    if exact:
        model.double().set_experts_implementation("eager")
    total, count = loss_fn(model(**inputs_of(family, IDS)), IDS)
    (total / count).backward()
    assert total.isfinite(), "its loss is not finite"
    return total.item() / count, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def distance(grads, expected):
    return RATE * max(float((grad - expected.get(name, 0)).abs().max()) for name, grad in grads.items())


def outcome(family):
    try:
        loss, grads = plain_step(family)
    except Exception as error:
        return f"untried: plain transformers fails at a tiny size with {error!r}"[:240]
    model = build(family)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer, config = torch.optim.SGD(model.parameters(), lr=RATE), {"expert": {"size": 2}, "zero": {"stage": 3}}
    try:
        with start_engine(model, optimizer, transport="shm", unit=None, config=config, loss_fn=loss_fn) as engine:
            ids = IDS.tensor_split(2)[engine.data_rank]
            found = engine.train_step(inputs_of(family, ids), ids).loss
    except (phalanx.ConfigError, phalanx.UsageError) as error:
        return f"refused: {error}"
    gap = distance({name: (before[name] - p.detach()) / RATE for name, p in model.named_parameters()}, grads)
    if gap > TOLERANCE and gap > 4 * distance(grads, plain_step(family, exact=True)[1]):  # or fp32 itself is as far off
        return f"wrong: a step is off by {gap:.2g}"
    return "equal" if found == pytest.approx(loss, rel=TOLERANCE) else f"wrong: the loss is {found}, not {loss}"


def outcomes(names):
    transformers.logging.set_verbosity_error()
    return {name: outcome(name) for name in names}


@pytest.mark.slow
def test_each_kind_of_experts():
    assert run_ranks(2, outcomes, CURRENT)[0] == dict.fromkeys(CURRENT, "equal")


@pytest.mark.full
@pytest.mark.timeout(900)
def test_nine_in_ten_families_run_and_the_rest_are_refused():
    planned = [name for name in CONFIG_MAPPING_NAMES if getattr(CONFIG_MAPPING[name], "base_model_ep_plan", None)]
    found = run_ranks(2, outcomes, planned, limit=800)[0]
    others = {name: result for name, result in found.items() if result != "equal"}
    print(f"{len(found) - len(others)} of {len(found)} are equal", *others.items(), sep="\n")
    assert not [result for result in others.values() if result.startswith("wrong")]
    assert len(others) <= 0.1 * len(found)
