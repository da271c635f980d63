"""Tensor parallelism over more ranks than there are key-value heads, or over a number that does not divide them."""

from functools import partial
from itertools import product

import pytest
import torch
import transformers
from quantization import qlora
from split_models import CASES, HOMEMADE, HOMEMADE_PLAN, causal, with_lora

from phalanx.parallel.tensor.heads import Heads
from support.models import Case, token_batch
from support.parity import adamw, assert_close, check_parity, engine_for, share, train_plain
from support.ranks import run_ranks

EXPERTS = {"intermediate_size": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
ONE_HEAD = partial(causal, "qwen3", head_dim=4, num_key_value_heads=1, attention_bias=True)
THREE_HEADS = partial(causal, "cohere", hidden_size=24, num_attention_heads=6, num_key_value_heads=3, use_qk_norm=True)
SINKS = partial(causal, "gpt_oss", head_dim=4, num_key_value_heads=1, **EXPERTS)
TIED = CASES["tied"]  # it has two key-value heads


def layout(size, stage=0, transport="shm", tensor=None, **config):
    config |= {"precision": "fp32", "clip_grad_norm": 0.5, "tensor": {"size": size, **(tensor or {})}}
    return {"stage": stage, "transport": transport, "config": config}


def test_each_query_head_meets_its_own_key_value_head():
    for key_value, group, size in product(range(1, 9), range(1, 9), range(2, 17)):
        if (query := key_value * group) % size == 0:
            heads = Heads(query, key_value, size)
            selected = [heads.select(torch.arange(key_value), 0, rank) for rank in range(size)]
            expected = torch.arange(key_value).repeat_interleave(group)
            assert torch.equal(torch.cat(selected).repeat_interleave(heads.local_group), expected), heads


def two_ranks():
    sequences = layout(2, tensor={"sequence_parallel": True}, activation_checkpointing=True)
    check_parity(Case(ONE_HEAD, token_batch), [layout(2, 3), sequences], rows=(3, 2))
    check_parity(Case(THREE_HEADS, token_batch), [layout(2, 3), sequences], rows=(3, 2))
    check_parity(Case(partial(with_lora, ONE_HEAD), token_batch), [layout(2)], rows=(3, 2))
    adapted = Case(partial(with_lora, SINKS, target_modules=["q_proj", "k_proj", "o_proj"]), token_batch)
    check_parity(adapted, [layout(2, 3, tensor={"split_vocabulary": False})], rows=(3, 2))


def test_one_head_or_three_on_two_ranks_with_lora_sinks_and_split_sequences():
    run_ranks(2, two_ranks)


def four_ranks():
    check_parity(HOMEMADE, [layout(4, tensor={"plan": HOMEMADE_PLAN})], rows=(3, 2))  # its 6 keys split unevenly
    pipelined = layout(2, 1, "strict", pipeline={"size": 2, "schedule": "zero_bubble"})
    others = [layout(2, 3), layout(2, expert={"size": 2}), layout(2, context={"size": 2})]
    check_parity(Case(SINKS, token_batch), [pipelined, *others], rows=(5, 4))


@pytest.mark.slow
def test_a_fused_projection_of_ones_own_and_each_other_axis():
    run_ranks(4, four_ranks)


def resume(folder, step, size, stage):
    batches = TIED.batches([4, 5, 3])
    expected = train_plain(TIED, batches[: step + 1], adamw, clip=0.5).state
    with engine_for(TIED, adamw, **layout(size, stage)) as engine:
        engine.load(folder / "checkpoints", missing_ok=not step)
        assert engine.steps == step
        engine.train_step(*share(batches[step], engine))
        engine.save(folder / "checkpoints")
        engine.export(exported := folder / f"model {step}")
        plain = transformers.AutoModelForCausalLM.from_pretrained(exported)
        assert_close(plain.state_dict(), expected)
        tokens = batches[0][0]["input_ids"]
        options = {"max_new_tokens": 3, "attention_mask": torch.ones_like(tokens)}
        assert torch.equal(engine.model.generate(tokens, **options), plain.generate(tokens, **options))
    assert_close(engine.model.eval()(tokens).logits, plain(tokens).logits)


def through_layouts(folder):
    for step, (size, stage) in enumerate([(2, 3), (4, 1), (1, 3)]):
        resume(folder, step, size, stage)


def test_checkpoints_and_exports_move_between_layouts(tmp_path):
    run_ranks(4, through_layouts, tmp_path)


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt_oss", marks=pytest.mark.full)])
def test_qlora(tmp_path, family):
    pytest.importorskip("bitsandbytes")
    folder = qlora.saved(tmp_path, family, num_key_value_heads=1)
    expected = qlora.history_of_plain(qlora.peer(folder))
    run_ranks(2, qlora.check_layouts, folder, expected, [{"tensor": {"size": 2}, "precision": "fp32"}])


def latent_attention_with_dropout():
    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    build = partial(causal, "minicpm3", num_key_value_heads=4, **sizes)
    case = Case(partial(with_lora, build, lora_dropout=0.5), token_batch)
    latents = []
    with engine_for(case, **layout(2)) as engine:
        norm = engine.model.get_base_model().model.layers[1].self_attn.kv_a_layernorm
        norm.register_forward_hook(lambda _, inputs, output: latents.append(output.tolist()))
        engine.train_step(*case.batches([3])[0])
    return latents


def test_an_adapter_that_is_not_split_drops_the_same_inputs_on_all_ranks():
    first, second = run_ranks(2, latent_attention_with_dropout)
    assert first == second != []
