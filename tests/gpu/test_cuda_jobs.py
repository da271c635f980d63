"""`phalanx train` on its tuned CUDA path: bf16, packed sequences and fused layers."""

from collections import Counter
from unittest import mock

import pytest
from finetune import tiny
from finetune.jobs import rank_runs
from gpu.test_cuda_streams import waits_for_the_gpu

from phalanx.finetune import steps
from phalanx.model.fusion.attention import operator
from support.gpus import on_gpus

pytestmark = pytest.mark.gpu
core = pytest.mark.gpu_core
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


def watch_a_job(job):
    """Returns the host's waits and the sequence length of each step after the first, and the attention kernels used."""
    found, kernels, train, choose = [], Counter(), steps._train, operator.choose_kernel

    def watched(run, inputs, target):
        with waits_for_the_gpu() as waits:
            result = train(run, inputs, target)
        found.append(
            ([f"{each.filename}:{each.lineno}: {each.message}" for each in waits], inputs["input_ids"].shape[1])
        )
        return result

    def counted(problem):
        kernels[type(kernel := choose(problem)).__name__] += 1
        return kernel

    with mock.patch.object(steps, "_train", watched), mock.patch.object(operator, "choose_kernel", counted):
        [(code, _, err)] = rank_runs([job])
    assert (code, err) == (0, ""), err
    return found[1:], set(kernels)


@pytest.mark.parametrize(
    ("link", "kind", "changes", "keys", "kernel"),
    [
        pytest.param("nccl", "llama", {}, {"zero": {"stage": 3}}, "_FlashKernel", marks=core),
        pytest.param("alone", "gemma2", {"head_dim": 264, "sliding_window": 9}, {}, "TiledKernel", marks=core),
        ("alone", "mistral", {"sliding_window": 9}, {"activation_checkpointing": True}, "_FlashKernel"),
        ("alone", "llama", {}, {"compile": True, "zero": {"stage": 3}}, "_FlashKernel"),
        ("alone", "gpt2", tiny.DROPOUT, {}, "_FlashKernel"),
        ("alone", "phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, {}, "_FlashKernel"),
        ("nccl", "llama", {}, {"tensor": {"size": 2}}, "_FlashKernel"),
        ("nccl", "llama", {}, {"pipeline": {"size": 2, "split": ["model.layers.1"]}}, "_FlashKernel"),
    ],
)
def test_the_host_waits_once_a_step_in_a_job(tmp_path, link, kind, changes, keys, kernel):
    model = tiny.save(tmp_path / "base", kind, **changes)
    engine = {"precision": "bf16", "micro_batch_size": 1, **keys}
    job = tiny.write_job(
        tmp_path, rows=70, model=model, batch_size=4, max_steps=3, data={"max_length": 120}, engine=engine
    )
    for found, kernels in on_gpus(link, watch_a_job, job):
        waits, width = found[-1]  # a tensor group also compares its weights at steps 1, 2, 4, 8 and so on
        assert (len(waits), width) == (1, 120), waits
        assert kernel in kernels


@pytest.mark.parametrize("tokens", [[], ["<|close|>"]])
def test_unpacked_sequences_are_padded_to_few_lengths(tmp_path, tokens):
    data, engine = {"packed": False, "max_length": 128}, {"precision": "bf16"}
    job = tiny.write_job(tmp_path, rows=12, batch_size=2, data=data, engine=engine, lora={"rank": 2, "tokens": tokens})
    [(found, _)] = on_gpus("alone", watch_a_job, job)
    assert [(len(waits), width) for waits, width in found] == [(1, 64)] * 5, found
