"""Buffers that are sparse or expanded take new values like any other."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from phalanx.parallel.pipeline.replay.tensor_values import TensorValues
from support.parity import assert_close, start_engine
from support.ranks import run_ranks

KINDS = {
    "plain": torch.clone,
    "expanded": lambda values: values[:1].expand(3, 3),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
}


def values_of(rank):
    return torch.ones(3, 3).tril(rank) * (rank + 1)


def shared_buffers():
    model = nn.Linear(2, 2)
    for name, make in KINDS.items():
        model.register_buffer(name, make(values_of(dist.get_rank())))
    with start_engine(model):
        for name, make in KINDS.items():
            assert_close(model.get_buffer(name).to_dense(), make(values_of(0)).to_dense(), name)


def test_every_rank_starts_with_rank_0s_buffers():
    run_ranks(2, shared_buffers)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", ["plain", "coo", "csr"])
def test_a_write_is_undone(kind):
    kept = TensorValues([tensor := KINDS[kind](values_of(0))])
    tensor.mul_(2)
    assert kept.restore() == {id(tensor)}
    assert_close(tensor.to_dense(), values_of(0))
