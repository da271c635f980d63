"""Operations of equal size that are for different parameters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import phalanx
from phalanx.diagnose.doctor import examine
from support.ranks import run_ranks
from support.strict import strict_transport


class Swapped(nn.Module):
    """One rank of the tensor group runs the two halves in the other order."""

    def __init__(self):
        super().__init__()
        self.halves = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(2))

    def forward(self, x):
        return sum(half(x) for half in (self.halves[::-1] if dist.get_rank() == 1 else self.halves))


def train_swapped(folder, transport, is_strict):
    model = Swapped()
    tensor = {"size": dist.get_world_size(), "plan": {"halves.*.0": "colwise", "halves.*.1": "rowwise"}}
    config = {"tensor": tensor, "transport": transport, "run_dir": folder, "device": "cpu"}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with strict_transport(is_strict):
        engine = phalanx.Engine(model, optimizer, config, loss_fn=nn.functional.mse_loss)
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(phalanx.UsageError) as raised:
        engine.train_step(torch.ones(2, 4), torch.zeros(2, 4))
    assert all(map(torch.equal, before, model.parameters()))
    return str(raised.value)


@pytest.mark.parametrize(("transport", "strict"), [("shm", False), ("torch", False), ("auto", True)])
def test_the_same_shapes_for_other_layers_are_an_error_that_names_both(transport, strict, tmp_path):
    [message] = set(run_ranks(4, train_swapped, tmp_path, transport, strict))
    assert (
        "rank 0 issued sum for halves.0.1 (all_reduce of 8 float32) where rank 1 issued sum for halves.1.1" in message
    )
    assert [(each.kind, each.ranks) for each in examine([str(tmp_path)]).findings] == [("collective_mismatch", (1,))]
