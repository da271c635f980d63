"""Keeping packed documents apart in a hybrid adds no wait for the GPU, and gives the reference's numbers there."""

import pytest
from finetune import tiny, todays_models
from finetune.test_check import rank_checks
from gpu.test_cuda_jobs import LONG_ROPE, watch_a_job

from support.gpus import on_gpus

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("link", "family", "keys", "lora"),
    [
        pytest.param("alone", "qwen3_5", {"activation_checkpointing": True}, None, marks=pytest.mark.gpu_core),
        ("alone", "lfm2", {"compile": True}, None),
        ("alone", "mamba2", {}, {"dropout": 0.1}),
        ("nccl", "qwen3_5", {"pipeline": {"size": 2}}, None),
        ("nccl", "qwen3_5", {"tensor": {"size": 2}}, None),
    ],
)
def test_the_host_waits_once_a_step_with_a_packed_hybrid(tmp_path, link, family, keys, lora):
    assert_one_wait(tmp_path, link, todays_models.save(tmp_path / "base", family), keys, lora)


def test_and_with_long_rope_for_each_document(tmp_path):
    model = tiny.save(tmp_path / "base", "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=20)
    assert_one_wait(tmp_path, "alone", model, {}, None)


def test_a_packed_hybrid_with_lora_on_its_experts_passes_the_check(tmp_path):
    job = tiny.write_job(tmp_path, model=todays_models.save(tmp_path / "base", "qwen3_5_moe"), lora={"rank": 4})
    [(code, out, err)] = on_gpus("alone", rank_checks, job, [], ())
    assert code == 0 and "the check passed" in out, out + err


def assert_one_wait(folder, link, model, keys, lora):
    engine, data = {"precision": "bf16", "micro_batch_size": 1, **keys}, {"max_length": 120}
    job = tiny.write_job(folder, rows=70, model=model, batch_size=2, max_steps=3, data=data, engine=engine, lora=lora)
    for found, _ in on_gpus(link, watch_a_job, job):
        waits, width = found[-1]
        assert (len(waits), width) == (1, 120), waits  # no document is that long, so they are packed
