"""On CUDA, gradients and all-gathered weights go straight to their places, and some collectives end late."""

from functools import partial

import pytest

from phalanx.distributed.transports import torch_backends
from phalanx.model import gradient_sinks
from phalanx.model.fusion import matmul
from support.gpus import on_gpus
from support.models import Case, llama, token_batch
from support.parity import check_parity, engine_for, share

pytestmark = pytest.mark.gpu
TIED = Case(partial(llama, tie_word_embeddings=True), token_batch)


def check(settings):
    gradient_sinks.MIN_ELEMENTS = matmul._MIN_ELEMENTS = torch_backends._DIRECT_BYTES = 0
    common = {"transport": "torch", "unit": 3000}
    layouts = [{**common, "config": {"zero": zero, "micro_batch_size": 2}} for zero in settings]
    check_parity(TIED, layouts, rows=(8, 8, 8, 5), device="cuda")
    norms = []
    for fuses in (False, True):  # bf16 products, summed in fp32
        config = {"device": "cuda", "precision": "bf16", "micro_batch_size": 1, "fuse_layers": fuses}
        with engine_for(TIED, **common, config=config) as engine:
            norms.append(engine.train_step(*share(TIED.batches([8])[0], engine)).grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=2**-7)


def test_two_ranks_equal_one_process():
    settings = [{"stage": 3}, {"stage": 3, "reshard": False}, {"stage": 2, "overlap_param_gather": True}]
    on_gpus("nccl", check, [*settings, {"stage": 3, "reshard": False, "offload_params": "cpu"}], ranks=2)


def test_replicas_equal_one_process():
    settings = [{"stage": 3, "replicas": 2}, {"stage": 2, "replicas": 2, "offload_optimizer": "cpu"}]
    on_gpus("nccl", check, settings, ranks=4)
