"""Trainers on CUDA, against the stock ones in one process on the CPU."""

import pytest
from integrations.test_trainer_parity import OFFLOAD, compare, every_case, zero  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.mark.gpu_core
def test_trainers_on_gpus(compare):  # noqa: F811
    compare(2, [("classifier", zero(3)), ("dpo", zero(3))], "nccl")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("half", [0, 1])
def test_every_trainer_on_gpus(compare, ranks, half):  # noqa: F811
    compare(ranks, every_case(zero(3), zero(2), OFFLOAD)[half::2], "nccl")
