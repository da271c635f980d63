"""Loaders and nested batches."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import phalanx
from phalanx.data.loader import Loader
from phalanx.model.batch import concat_outputs, split_batch
from support.models import CASES
from support.parity import engine_for
from support.ranks import run_ranks


def epochs(rows, batch_size, ranks, shuffle, **options):
    """Two epochs of global batches, put together from the ranks' shares. The last rank is idle."""
    meshes = [SimpleNamespace(share=rank, data_size=ranks) for rank in range(ranks + 1)]
    loaders = [Loader(range(rows), batch_size, shuffle, 3, mesh, dict(options)) for mesh in meshes]
    found = [[torch.cat(shares).tolist() for shares in zip(*loaders, strict=True)] for _ in range(2)]
    assert len(found[0]) == len(loaders[0])
    return found


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 40), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_every_row_comes_once_in_an_order_that_no_layout_changes(rows, batch_size, ranks, shuffle):
    found = epochs(rows, batch_size, ranks, shuffle)
    assert found == epochs(rows, batch_size, 1, shuffle)
    for epoch in found:
        assert sorted(row for batch in epoch for row in batch) == list(range(rows))
        assert all(len(batch) == batch_size for batch in epoch[:-1])
    if rows > 8:
        assert (found[0] != found[1]) == shuffle


def test_drop_last_drops_only_the_short_global_batch():
    assert epochs(7, 3, 2, False, drop_last=True)[0] == [[0, 1, 2], [3, 4, 5]]


def test_workers_and_collation_give_an_empty_batch_of_the_same_structure():
    rows = [{"x": torch.full((3,), float(row)), "name": f"row {row}"} for row in range(3)]
    options = {"num_workers": 1, "persistent_workers": True}
    loader = Loader(rows, 2, False, 0, SimpleNamespace(share=1, data_size=2), options)
    for _ in range(2):
        assert [(batch["x"].shape, batch["name"]) for batch in loader] == [((1, 3), ["row 1"]), ((0, 3), [])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": iter([1]), "batch_size": 1}, r"engine\.batches"),
        ({"dataset": [1], "batch_size": 0}, "positive"),
        ({"dataset": [1], "batch_size": 1, "sampler": [0]}, "takes no sampler"),
    ],
)
def test_a_loader_that_cannot_keep_its_promise_is_refused(arguments, message):
    with engine_for(CASES["mlp"]) as engine, pytest.raises(phalanx.UsageError, match=message):
        engine.loader(**arguments)


def one_rank_has_nothing():
    mine = [({"ids": torch.ones(2, 4, dtype=torch.int32), "text": ["a", "b"]}, None)] * 2 * dist.get_rank()
    with engine_for(CASES["mlp"]) as engine:
        return [(batch["ids"].shape, batch["ids"].dtype, batch["text"], y) for batch, y in engine.batches(mine)]


def test_a_rank_without_any_data_borrows_the_structure():
    assert run_ranks(2, one_rank_has_nothing)[0] == [((0, 4), torch.int32, [], None)] * 2


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    mode: str


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 12), st.integers(1, 13))
def test_cutting_and_joining_nested_batches_changes_nothing(rows, size):
    x = torch.arange(rows * 2).view(rows, 2)
    inputs = {"pair": Pair(x, [x + 1, None]), "record": Record(-x, "fast"), "text": list(map(str, range(rows))), "k": 3}
    pieces = split_batch(inputs, x[:, 0], size)
    assert [piece.samples for piece in pieces] == [len(part) for part in x.split(size)]
    assert torch.equal(torch.cat([piece.target for piece in pieces]), x[:, 0])
    assert repr(concat_outputs([piece.inputs for piece in pieces], [piece.samples for piece in pieces])) == repr(inputs)


@pytest.mark.parametrize("seed", [None, "7", 0.5, torch.tensor([1, 2])])
def test_a_seed_that_is_no_whole_number_is_refused(seed):
    with pytest.raises(phalanx.UsageError, match="seed should be a whole number"):
        Loader(range(9), 3, True, seed, SimpleNamespace(share=0, data_size=1), {})


@pytest.mark.parametrize("seed", [torch.tensor(7), np.int32(7)])
def test_a_whole_number_of_any_type_gives_one_order(seed):
    plain, other = (Loader(range(9), 9, True, each, SimpleNamespace(share=0, data_size=1), {}) for each in (7, seed))
    assert (other.identity, next(iter(other)).tolist()) == (plain.identity, next(iter(plain)).tolist())
