"""Tensor parallelism on CUDA, for shared key-value heads and for the families that have a plan."""

import pytest
from tensor.planned_families import NEEDS_OTHER_INPUTS, SAMPLE, check_families, planned_families

from support.gpus import on_gpus

pytestmark = pytest.mark.gpu
PARTS = 8


@pytest.mark.gpu_core
def test_one_key_value_head_sinks_and_latent_attention():
    on_gpus("nccl", check_families, ["gpt_oss", "minicpm3"], 1, "cuda")


def test_what_plans_say_or_overlook():
    on_gpus("gloo", check_families, SAMPLE, 1, "cuda")


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family_with_a_plan_equals_one_process(part):
    names = [name for name in planned_families() if name not in NEEDS_OTHER_INPUTS]
    on_gpus("nccl", check_families, names[part::PARTS], 1, "cuda")
