"""A LoRA job's checkpoints, samples and best step on CUDA."""

import json

import pytest
from finetune import tiny
from finetune.jobs import rank_runs, results
from safetensors import safe_open

from phalanx.checkpoint.fingerprints import whole_fingerprint
from support.gpus import on_gpus

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("link", "engine"),
    [
        pytest.param("alone", {}, marks=pytest.mark.gpu_core),
        ("nccl", {}),
        ("nccl", {"zero": {"offload_optimizer": "cpu", "offload_params": "cpu"}}),
        ("nccl", {"pipeline": {"size": 2}}),
    ],
)
def test_a_job_resumes_from_a_background_save_with_the_fingerprints_of_the_cpu(tmp_path, link, engine):
    keys = {"lora": {"rank": 2}, "max_steps": 3, "checkpoint": {"every": 1, "keep": 3, "keep_best": True}}
    keys |= {"eval": {"prompts": ["red"], "max_new_tokens": 3}, "engine": {"precision": "bf16", **engine}}
    job, out, again = tiny.write_job(tmp_path, data={"validation": 2}, **keys), tmp_path / "out", tmp_path / "again"
    [(code, _, err)], *_ = on_gpus(link, rank_runs, [job])
    assert code == 0, err
    (again / "checkpoints").mkdir(parents=True)
    first = (out / "checkpoints/000001-step-1").rename(again / "checkpoints/000001-step-1")
    [(code, _, err)], *_ = on_gpus(link, rank_runs, [job, f"output_dir={again}"])
    assert code == 0, err
    assert results(again) == (results(out)[0][1:], results(out)[1])
    assert (again / "samples.jsonl").read_text().splitlines() == (out / "samples.jsonl").read_text().splitlines()[1:]
    with safe_open(tmp_path / "base/model.safetensors", "pt") as file:
        head = file.get_tensor("lm_head.weight")
    fingerprints = json.loads((first / "index.json").read_text())["base"]["fingerprints"]
    assert fingerprints["base_model.model.lm_head.weight"] == whole_fingerprint(head.shape, head.__getitem__)
