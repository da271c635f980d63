"""Fused layers where the engine splits, recomputes or moves what lies around them."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from support.gpus import on_gpus
from support.models import Case, llama
from support.parity import assert_same_history, check_parity, engine_for, history_of, share, train_plain
from support.ranks import run_ranks


def packed_batch(samples, generator):
    ids = torch.randint(0, 20, (samples, 13), generator=generator)
    positions = (torch.arange(13) % 5).repeat(samples, 1)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}, None


def reentrant():
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def adapted(**options):
    kept = ["post_attention_layernorm", "up_proj"]
    config = LoraConfig(r=2, target_modules=["q_proj", "gate_proj"], modules_to_save=kept, **options)
    return get_peft_model(llama(), config)


def decomposed():
    return adapted(use_dora=True)


def _split_at(*modules):
    layouts = [{"config": {"pipeline": {"size": 2, "split": [f"model.layers.1.{name}"]}}} for name in modules]
    check_parity(Case(llama, packed_batch), layouts, rows=(4, 3))


def test_a_pipeline_may_be_split_inside_a_fused_layer():
    run_ranks(2, _split_at, "self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj")


def _shard(build):
    configs = ({"activation_offload": True}, {"activation_checkpointing": True})
    check_parity(Case(build, packed_batch), [{"stage": 3, "config": config} for config in configs], rows=(4, 3))


@pytest.mark.parametrize("build", [llama, reentrant, adapted, decomposed])
def test_sharded_weights_with_offloaded_or_recomputed_activations(build):
    run_ranks(2, _shard, build)


def _two_engines():
    case = Case(llama, packed_batch)
    batches = case.batches((4, 3))
    with engine_for(case, stage=3) as second:
        with engine_for(case, stage=3) as first:
            results = [[each.train_step(*share(batch, each)) for each in (first, second)] for batch in batches]
            assert_same_history(history_of(first, [pair[0] for pair in results]), train_plain(case, batches))
        results = [*(pair[1] for pair in results), second.train_step(*share(batches[0], second))]
        assert_same_history(history_of(second, results), train_plain(case, [*batches, batches[0]]))


def test_two_engines_of_one_architecture_take_turns_and_one_outlives_the_other():
    run_ranks(2, _two_engines)


def _flash_sized():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=2, initializer_range=0.2, **sizes))


def _long_documents(samples, generator):
    ids, positions = (
        torch.randint(0, 20, (samples, 96), generator=generator),
        (torch.arange(96) % 40).repeat(samples, 1),
    )
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}, None


def _packed_in_bf16(device):
    case = Case(_flash_sized, _long_documents)
    batches, config = case.batches((4, 4)), {"precision": "bf16", "activation_checkpointing": True, "device": device}
    with engine_for(case, stage=3, transport="torch", config=config) as engine:
        results = [engine.train_step(*share(batch, engine)) for batch in batches]
    plain = train_plain(case, batches)
    assert [result.loss for result in results] == pytest.approx(plain.losses, rel=0.01)
    assert [result.grad_norm for result in results] == pytest.approx(plain.norms, rel=0.03)


def test_packed_sequences_in_bf16_stay_near_fp32():
    run_ranks(2, _packed_in_bf16, "cpu")


@pytest.mark.gpu
def test_packed_sequences_on_flash_attention_stay_near_fp32():
    on_gpus("alone", _packed_in_bf16, "cuda")
