"""The CUDA code that an ordinary step does not reach: fallbacks, refusals, checks and unusual inputs."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from distributed.test_operations import open_group
from finetune import tiny
from finetune.test_check import rank_checks

import phalanx
from phalanx.finetune.check.reference import ReferenceModel
from phalanx.model.fusion import dispatch, swiglu
from phalanx.optim import fused
from phalanx.parallel import head
from phalanx.runtime import device
from support.gpus import on_gpus
from support.models import CASES, Case, token_batch
from support.parity import adamw, check_parity

pytestmark = pytest.mark.gpu


def without_triton():
    for name in ("phalanx.optim.cuda_kernel", "phalanx.model.fusion.cuda_kernels"):
        sys.modules[name] = None
    vars(phalanx.model.fusion).pop("cuda_kernels", None)
    with pytest.warns(phalanx.errors.PhalanxWarning) as said, mock.patch.dict(fused._BATCH, cuda=500):
        check_parity(CASES["llama"], [{"transport": "torch"}], rows=(3, 2), make_optimizer=adamw, device="cuda")
    assert sum("Triton" in str(each.message) for each in said) == 2
    assert not dispatch.has_kernel(gate := torch.ones(3, device="cuda")) and swiglu(gate, gate).is_cuda


def test_without_triton_torchs_operations_give_the_same_numbers():
    on_gpus("alone", without_triton)


def test_a_gpu_that_is_not_there_is_refused():
    count = torch.cuda.device_count()
    with pytest.raises(phalanx.ConfigError, match=f"torch sees {count} CUDA devices"):
        device.pick_device(f"cuda:{count}", 0)


def test_an_upload_keeps_its_layout_and_its_host_copy_is_never_stale(monkeypatch):
    gpu = device.pick_device("cuda", 0)
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for limit in (1 << 20, 8):
        monkeypatch.setattr(device, "_PINNED_BYTES", limit)
        moved = device.upload(images, gpu)
        assert moved.stride() == images.stride() and torch.equal(moved.cpu(), images)
    monkeypatch.undo()
    moved = device.upload(ids := torch.arange(4), gpu)
    ids.zero_()
    assert device.host_copy_of(moved).tolist() == moved.tolist() == [0, 1, 2, 3]
    assert device.host_copy_of(moved.add_(1)) is None


def with_nothing_to_send():
    group = open_group("auto", device=(gpu := device.pick_device("auto", torch.distributed.get_rank())))
    empty, one = torch.empty(0, device=gpu), torch.ones(1, device=gpu)
    group.reduce_scatter(empty, empty, [0], accumulate=False, what="nothing").wait()
    group.all_reduce(one, what="one").wait()
    assert one.item() == 2


def test_an_empty_reduce_scatter_leaves_nccl_in_step():
    on_gpus("nccl", with_nothing_to_send)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_heads_chunks_add_up_on_a_gpu_without_fast_bf16(dtype, monkeypatch):
    monkeypatch.setattr(head, "has_fast_bf16", lambda _: False)
    left, right = torch.randint(-3, 4, (2, 2, 8, 8), device="cuda").to(dtype)
    total = head.add_matmul(head.add_matmul(None, torch.mm, left[0], right[0]), torch.mm, left[1], right[1])
    assert torch.equal(total, (left.float() @ right.float()).sum(0))


def checked(job, runs_out):
    usual = ReferenceModel._run_batch_on

    def pass_on(plain, place, batch):
        if runs_out and place.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(plain, place, batch)

    with mock.patch.object(ReferenceModel, "_run_batch_on", pass_on):
        return rank_checks(job, [], [])


@pytest.mark.parametrize("runs_out", [False, True], ids=["beside the engine", "on the CPU, for lack of room"])
def test_a_job_on_gpus_passes_its_check_against_plain_pytorch(tmp_path, runs_out):
    outcome, _ = on_gpus("nccl", checked, tiny.write_job(tmp_path, batch_size=4), runs_out)
    assert outcome[0] == 0, outcome


def hybrid():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    layers = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "block_multiple_of": 8}
    return transformers.Lfm2ForCausalLM(transformers.Lfm2Config(vocab_size=40, **sizes, **layers))


@pytest.mark.parametrize("build", [hybrid, partial(tiny.model, "qwen3_moe", num_experts=4, num_experts_per_tok=2)])
def test_a_hybrid_and_a_mixture_of_experts_equal_one_process(build):
    layouts = [{"transport": "torch", "stage": 3, "unit": 3000}]
    on_gpus("nccl", check_parity, Case(build, token_batch), layouts, rows=(4, 3), device="cuda")
