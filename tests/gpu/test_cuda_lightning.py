"""The Lightning strategy and the stand-ins for DeepSpeed's names on CUDA, against one process on the CPU."""

import pytest
from compat import test_deepspeed_names as names
from lit.modules import LanguageModel, run, texts
from lit.test_lightning_checkpoints import EVERY, _weights

from support.gpus import on_gpus
from support.parity import assert_close
from support.ranks import run_ranks

pytestmark = pytest.mark.gpu
OFFLOADED = {"zero": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}}
ACCUMULATING = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}


def _run_each(configs, folder, **options):
    return [run(config, folder, device="cuda", **options) for config in configs]


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.gpu_core), 3])
def test_a_module_equals_one_process(ranks, tmp_path):
    configs = [{"zero": {"stage": 1}}, OFFLOADED]
    (expected,) = run_ranks(1, run, None, tmp_path, **ACCUMULATING)
    assert_close(on_gpus("nccl", _run_each, configs, tmp_path, ranks=ranks, **ACCUMULATING), [[expected] * 2] * ranks)


def test_a_language_model_equals_one_process(tmp_path):
    configs, options = [{"zero": {"stage": 3}}, {"tensor": {"size": 2}}], {"make": LanguageModel, "data": texts}
    (expected,) = run_ranks(1, run, None, tmp_path, **options)
    assert_close(on_gpus("nccl", _run_each, configs, tmp_path, **options), [[expected] * 2] * 2)


def _save_and_resume(folder):
    expected = _weights(OFFLOADED, folder, saves={**EVERY, "every_n_train_steps": 4}, device="cuda")
    assert_close(_weights({"zero": {"stage": 2}}, folder, folder / "4.ckpt", device="cuda"), expected)
    losses = run(OFFLOADED, folder, LanguageModel, texts, device="cuda", precision="16-mixed")["losses"]
    assert all(0 < loss < 10 for loss in losses)


def test_resuming_and_fp16(tmp_path):
    on_gpus("nccl", _save_and_resume, tmp_path)


def test_a_deepspeed_script_with_zero_init(tmp_path):
    assert_close(on_gpus("nccl", names.whole_script, tmp_path), [(names.plain(),) * 3] * 2)
