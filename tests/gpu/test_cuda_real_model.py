"""`phalanx train` fine-tunes a real model on two GPUs, is stopped, resumes and exports, with the CPU's losses."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from finetune import tiny
from finetune.jobs import rank_runs
from huggingface_hub import snapshot_download

from support.bf16 import emulate_bf16_matmul
from support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
PUBLIC_CHATS = ROOT.parent / "shared/samples/data/sharegpt_fastchat_50.json"
CHATS = PUBLIC_CHATS if PUBLIC_CHATS.exists() else ROOT / "examples/demo/questions.jsonl"
STEPS, LIMIT = 4, 600
BF16 = 0.01  # of a loss; the two devices' kernels round in different places


@pytest.fixture
def model():
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt", "model.safetensors"]
    try:
        return snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
    except OSError:
        pytest.skip(f"{name} is not cached, and the hub is unreachable")


def train(job, *overrides, stop_after=None):
    """Returns the exit code and the output. The launcher gets SIGTERM once `stop_after` holds a line."""
    command = [sys.executable, "-m", "phalanx", "train", str(job), *overrides]
    log, deadline = job.with_name("log"), time.monotonic() + LIMIT
    with log.open("w") as out, subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out) as process:
        try:
            while stop_after and process.poll() is None and time.monotonic() < deadline:
                if stop_after.exists() and stop_after.read_text():
                    process.send_signal(signal.SIGTERM)
                    break
                time.sleep(0.01)
            return process.wait(deadline - time.monotonic()), log.read_text()
        finally:
            process.kill()


def on_the_cpu(job, output):
    """Runs the job on the CPU, also in bf16, where small updates reach the weights later than in fp32."""
    torch.set_num_threads(2)
    emulate_bf16_matmul()
    return rank_runs([str(job), "engine.device=cpu", f"output_dir={output}"])


def cosine_of_updates(base, first, second):
    """Returns the cosine between what two fine-tunes added to the base model's weights."""
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (base, first, second)]
    products = torch.zeros(2, 2, dtype=torch.float64)
    for before, *after in zip(*(model.requires_grad_(False).parameters() for model in models), strict=True):
        for old, *new in zip(*(weight.flatten().split(1 << 16) for weight in (before, *after)), strict=True):
            updates = torch.stack(new).double() - old
            products += updates @ updates.T
    return float(products[0, 1] / products.diagonal().prod().sqrt())


@pytest.mark.gpu_core
@pytest.mark.timeout(3 * LIMIT)
def test_a_real_model_is_fine_tuned_resumed_and_exported_with_the_cpus_losses(model, tmp_path):
    settings = {
        "model": model,
        "data": {"path": str(CHATS), "max_length": 128, "validation": 2},
        "batch_size": 2,
        "max_steps": STEPS,
        "optimizer": {"lr": 2e-5},
        "checkpoint": {"keep": 1},
        "output_dir": str(tmp_path / "gpu"),
        "engine": {"precision": "bf16", "zero": {"stage": 3}},
    }
    (job := tmp_path / "job.yaml").write_text(json.dumps(settings))

    code, said = train(job, "--nproc", "2", stop_after=tmp_path / "gpu/metrics.jsonl")
    assert code == 75 and "2 ranks on cuda, ZeRO-3, bf16" in said and "packed sequences" in said, said
    assert "slower" not in said, said  # as it says when a fused kernel gives way
    assert len(tiny.read_metrics(tmp_path / "gpu")) < STEPS
    code, said = train(job, "--nproc", "2")
    assert code == 0 and "resum" in said, said
    [[(code, said, errors)]] = run_ranks(1, on_the_cpu, job, tmp_path / "cpu", limit=LIMIT)
    assert code == 0 and "1 rank on cpu" in said, said + errors

    on_gpus, on_cpu = (tiny.read_metrics(tmp_path / name) for name in ("gpu", "cpu"))
    print(
        *(f"{gpu['loss']:.4f} on GPUs, {cpu['loss']:.4f} on the CPU" for gpu, cpu in zip(on_gpus, on_cpu, strict=True))
    )
    for key in ("step", "tokens", "trained_tokens"):
        assert [line[key] for line in on_gpus] == [line[key] for line in on_cpu]
    assert [line["loss"] for line in on_gpus] == pytest.approx([line["loss"] for line in on_cpu], rel=BF16)
    assert on_gpus[-1]["validation_loss"] == pytest.approx(on_cpu[-1]["validation_loss"], rel=BF16)

    assert cosine_of_updates(model, tmp_path / "gpu/model", tmp_path / "cpu/model") > 0.9
