"""What transformers keeps in fp32 under bf16 or fp16 stays so in the engine."""

import pytest
import torch
import transformers

from support.parity import sgd, start_engine
from support.pretrained import with_lora
from support.ranks import run_ranks

BATCH = {"input_ids": torch.arange(2, 26).view(4, 6), "labels": torch.arange(30, 54).view(4, 6)}
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
EXPERTS = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}


def overflowing_t5(folder):
    for stage in (0, 2, 3):
        plain = transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float16)
        model = transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        config = {"precision": "fp16", "loss_scale": {"initial": 1}}
        with start_engine(model, sgd(model.parameters()), stage=stage, config=config) as engine:
            assert engine.eval_step(BATCH).loss == pytest.approx(plain(**BATCH).loss.item(), abs=0.01)
            assert not engine.train_step(BATCH).skipped


def test_a_t5_whose_activations_overflow_fp16_has_transformers_loss(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.data *= 300 if name.endswith(("wo.weight", "wi.weight")) else 1
    model.save_pretrained(tmp_path)
    run_ranks(2, overflowing_t5, tmp_path)


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm4_moe"])
def test_routers_have_the_dtypes_that_from_pretrained_gives(tmp_path, family, has_adapter):
    config = transformers.AutoConfig.for_model(family, n_group=1, topk_group=1, **SIZES, **HEADS, **EXPERTS)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = {name: parameter.dtype for name, parameter in plain.named_parameters()}
    assert set(expected.values()) == {torch.float32, torch.bfloat16}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    parameters = dict(model.named_parameters())
    model = with_lora(model, target_modules=["o_proj"]) if has_adapter else model
    with start_engine(model, sgd(model.parameters()), stage=3, config={"precision": "bf16"}) as engine:
        assert {name: parameter.dtype for name, parameter in parameters.items()} == expected
        assert engine.train_step(BATCH).loss == pytest.approx(plain(**BATCH).loss.item(), abs=0.01)
