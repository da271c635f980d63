"""A failure in one rank's local work is raised on all ranks, named by who must act."""

import pytest
import torch.distributed as dist
from torch import nn

from phalanx.distributed import all_or_none
from phalanx.errors import ClusterError, DataError, ElsewhereError, UsageError
from support.parity import start_engine
from support.ranks import run_ranks


def failures():
    with start_engine(nn.Linear(2, 2)) as engine:
        host = engine._open_parts().mesh.host
        for raised, expected in [(DataError, DataError), (ElsewhereError, UsageError), (OSError, ClusterError)]:
            with pytest.raises(expected, match="work on rank 1: broken"), all_or_none(host, "work"):
                if dist.get_rank():
                    raise raised("broken")


def test_a_subclass_keeps_the_kind_of_its_base():
    run_ranks(2, failures)
