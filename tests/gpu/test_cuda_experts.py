"""Split experts on CUDA: the results of one process, and one wait for the GPU in each layer."""

from unittest import mock

import pytest
import torch
from test_cuda_streams import waits_for_the_gpu

import simulated_cuda
from phalanx.parallel.expert import matmul
from support.gpus import on_gpus
from support.mixtures import GPT_OSS, LORA, QWEN
from support.parity import check_parity, engine_for, share, train_plain

pytestmark = pytest.mark.gpu
TWO = {"expert": {"size": 2}, "device": "cuda"}
OFFLOADED = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}


def parities(case, *configs):
    layouts = [{"transport": "torch", "unit": 3000, "config": TWO | config} for config in configs]
    check_parity(case, layouts, rows=(5, 1, 4), device="cuda")


def in_bf16(case):
    """The grouped kernel gives what a loop over the experts does, and a layer makes the host wait once."""
    batches, norms, usual = case.batches([4, 4]), [], matmul._has_kernel
    for has_kernel in (usual, lambda *_: False):
        with (
            mock.patch.object(matmul, "_has_kernel", has_kernel),
            engine_for(case, transport="torch", config=TWO | {"precision": "bf16"}) as engine,
        ):
            norms.append(engine.train_step(*share(batches[0], engine)).grad_norm)
            with waits_for_the_gpu() as said:
                engine.train_step(*share(batches[1], engine))
        places = [f"{each.filename}:{each.lineno}" for each in said]
        if simulated_cuda.is_active() and has_kernel is usual:  # which has torch's loop in place of the kernel
            places = [place for place in places if "matmul.py" not in place]
        assert sum("parallel/expert" in place for place in places) == engine.model.config.num_hidden_layers, places
    assert norms[0] == pytest.approx(norms[1], rel=0.01)
    assert norms[0] == pytest.approx(train_plain(case, batches[:1], device=torch.device("cuda")).norms[0], rel=0.05)


def core():
    parities(QWEN, {"zero": OFFLOADED, "activation_checkpointing": True, "micro_batch_size": 2})
    in_bf16(QWEN)


@pytest.mark.gpu_core
def test_split_experts_equal_one_process_and_wait_once_a_layer():
    on_gpus("nccl", core)


def others():
    parities(GPT_OSS, {"mlp_tile_size": 5})
    parities(LORA, {"zero": {"stage": 3}})
    parities(QWEN, {"zero": {"stage": 3}, "compile": True})
    in_bf16(LORA)


def test_biases_adapters_tiles_and_compiled_blocks():
    on_gpus("nccl", others)


def test_products_on_four_ranks():
    configs = {"zero": {"stage": 3}}, {"tensor": {"size": 2}}, {"pipeline": {"size": 2}, "zero": {"stage": 3}}
    on_gpus("nccl", parities, QWEN, *configs, ranks=4)
