"""A job assigns each batch's packed sequences so that the ranks' attention costs about the same."""

from types import SimpleNamespace

import numpy as np
import pytest
from finetune import tiny

from phalanx.data.loader import Loader
from phalanx.finetune.data.packing import pack


def shares(rows, batch_size, ranks, costs):
    """Of each batch, by rank. The last rank is idle."""
    meshes = (SimpleNamespace(data_size=ranks, share=rank) for rank in range(ranks + 1))
    loaders = [Loader(range(rows), batch_size, True, 0, mesh, {}) for mesh in meshes]
    for loader in loaders:
        loader.balance_by(costs)
    return [[share.tolist() for share in batch] for batch in zip(*loaders, strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_get_the_same_batch_in_shares_of_the_same_sizes_and_of_even_cost(seed):
    draw = np.random.default_rng(seed)
    ranks, batch_size, costs = int(draw.integers(1, 6)), int(draw.integers(1, 24)), draw.pareto(1, 50)
    for dealt, plain in zip(*(shares(50, batch_size, ranks, each) for each in (costs, None)), strict=True):
        assert sorted(np.concatenate(dealt)) == sorted(np.concatenate(plain))
        assert list(map(len, dealt)) == list(map(len, plain))
        totals = [costs[share].sum() for share in dealt[:ranks]]
        assert max(totals) - min(totals) <= max(costs[share].max(initial=0) for share in dealt) * (1 + 1e-12)


def test_two_long_documents_go_to_different_ranks():
    rows = pack(tiny.Examples(range(length) for length in (8, 8, 2, 2, 2, 2, 4, 4)), 8, keep_order=True)
    assert rows.costs.tolist() == [64, 64, 16, 32]
    [[first, second, _]] = shares(4, 4, 2, rows.costs)
    assert sorted([rows.costs[first].sum(), rows.costs[second].sum()]) == [80, 96]
