"""Pipelines, tensor parallelism and whole jobs on CUDA, against one plain PyTorch process."""

from functools import partial

import pytest
import torch
from finetune import tiny
from finetune.jobs import rank_runs
from finetune.plain import KEYS, assert_plain_loop_agrees, load, packed_rows, train

from support.gpus import CORE_ON_NCCL, on_gpus
from support.models import CASES, Case, llama, token_batch
from support.parity import STAGES, adamw, assert_close, check_parity

pytestmark = pytest.mark.gpu
EVEN = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
TIED = Case(partial(llama, **EVEN, num_hidden_layers=4, tie_word_embeddings=True), token_batch)
OFFLOADED = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}
SEQUENCES = {"size": 2, "sequence_parallel": True}


def check(link, case, *configs, ranks=2, **options):
    common = {"micro_batch_size": 2, "clip_grad_norm": 0.5}
    layouts = [{"transport": "torch", "unit": 3000, "config": common | config} for config in configs]
    on_gpus(link, check_parity, case, layouts, ranks=ranks, rows=(5, 1, 4), device="cuda", **options)


@pytest.mark.gpu_core
def test_every_stage_in_fp32_equals_one_process():
    check("nccl", CASES["mlp"], *({"zero": {"stage": stage}} for stage in STAGES))


@pytest.mark.parametrize("link", ["gloo", CORE_ON_NCCL])
@pytest.mark.parametrize(
    ("schedule", "shared", "more"),
    [
        ("gpipe", "transmit", {}),
        ("1f1b", "replicate", {"zero": OFFLOADED}),
        ("interleaved", "replicate", {"activation_checkpointing": True}),
        ("zero_bubble", "transmit", {"zero": {"stage": 3}}),
        ("zbv", "replicate", {"zero": {"stage": 1}, "activation_offload": True}),
    ],
)
def test_every_schedule_equals_one_process(link, schedule, shared, more):
    check(link, TIED, {"pipeline": {"size": 2, "schedule": schedule, "shared_params": shared}, **more})


@pytest.mark.parametrize("link", ["gloo", CORE_ON_NCCL])
def test_tensor_parallelism_equals_one_process(link):
    split = {"tensor": SEQUENCES, "activation_checkpointing": True, "zero": OFFLOADED}
    check(link, TIED, {"tensor": {"size": 2}}, split, make_optimizer=adamw)


@pytest.mark.parametrize("link", ["gloo", CORE_ON_NCCL])
def test_four_ranks_in_several_groups_equal_one_process(link):
    pipelined = {"pipeline": {"size": 2}, "zero": {"stage": 3}}
    check(link, TIED, pipelined, {**pipelined, "tensor": SEQUENCES}, {"zero": {"stage": 3, "replicas": 2}}, ranks=4)


@pytest.mark.gpu_core
def test_compiled_blocks_equal_one_process():
    check("alone", CASES["mlp"], {"compile": True, "zero": {"stage": 3}})


@pytest.mark.parametrize(
    ("link", "engine"),
    [
        ("alone", {}),
        ("alone", {"zero": OFFLOADED, "activation_checkpointing": True, "micro_batch_size": 1}),
        ("gloo", {}),
        pytest.param("nccl", {}, marks=pytest.mark.gpu_core),
        ("nccl", {"pipeline": {"size": 2}}),
        ("nccl", {"tensor": {"size": 2}}),
    ],
)
def test_a_job_equals_a_plain_loop(tmp_path, link, engine):
    job = tiny.write_job(tmp_path, rows=25, batch_size=4, **{**KEYS, "engine": KEYS["engine"] | engine})
    [(code, out, err)], *_ = on_gpus(link, rank_runs, [job])
    assert code == 0 and " on cuda" in out
    assert ["share a GPU" in line for line in err.splitlines()] == [True] * (link == "gloo"), err
    assert_plain_loop_agrees(tmp_path, packed_rows(25), batch_size=4, epochs=1)


@pytest.mark.parametrize(
    ("link", "engine"),
    [
        ("alone", {}),
        pytest.param("nccl", {"zero": OFFLOADED, "activation_checkpointing": True}, marks=pytest.mark.gpu_core),
        ("nccl", {"pipeline": {"size": 2}}),
    ],
)
def test_a_lora_job_equals_a_plain_loop_with_peft(tmp_path, link, engine):
    import peft

    targets, keys = ["q_proj", "down_proj"], {**KEYS, "engine": KEYS["engine"] | engine}
    job = tiny.write_job(tmp_path, rows=25, batch_size=4, lora={"rank": 4, "alpha": 6, "targets": targets}, **keys)
    [(code, out, err)], *_ = on_gpus(link, rank_runs, [job])
    assert (code, err) == (0, "") and " on cuda" in out
    base = load(tmp_path / "base")
    torch.manual_seed(0)
    expected = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    train(expected, tmp_path, packed_rows(25), batch_size=4, epochs=1)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    assert_close(adapter.state_dict(), expected.state_dict())
