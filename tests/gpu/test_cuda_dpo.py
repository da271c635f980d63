"""DPO on CUDA: TRL's numbers, and one wait for the GPU in a step."""

import pytest
from finetune import preferences
from finetune.jobs import rank_runs
from gpu.test_cuda_jobs import watch_a_job

from support.gpus import on_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def train_on_a_gpu(*jobs):
    [outcomes] = on_gpus("alone", rank_runs, *jobs)
    for code, out, err in outcomes:
        assert (code, err) == (0, "") and "on cuda" in out, out + err


@pytest.mark.parametrize("lora", [False, True])
def test_the_loss_the_rewards_and_the_gradients_are_those_of_trl(tmp_path, lora):
    preferences.assert_equals_trl(tmp_path, train_on_a_gpu, lora=lora)


@pytest.mark.parametrize(
    ("link", "keys"),
    [
        pytest.param("nccl", {}, marks=pytest.mark.gpu_core),
        ("nccl", {"tensor": {"size": 2}}),
        ("nccl", {"pipeline": {"size": 2, "split": ["model.layers.1"]}}),
        ("alone", {"compile": True}),
        ("alone", {"activation_checkpointing": True}),
        ("alone", {"precision": "fp16", "loss_scale": {"initial": 128}}),
    ],
)
def test_the_host_waits_once_a_step(tmp_path, link, keys):
    engine = {"precision": "bf16", "micro_batch_size": 1, **keys}
    job = preferences.write_job(tmp_path, 40, batch_size=4, max_steps=3, engine=engine)
    for found, _ in on_gpus(link, watch_a_job, job):
        waits, width = found[-1]
        assert (len(waits), width) == (1, 96), waits
