"""What forward writes or draws: the ranks hold one model, and no two passes share their random numbers."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import phalanx
from support.models import Case, Mlp, convnet, image_batch, mlp_batch
from support.parity import assert_close, check_parity, engine_for, share, start_engine
from support.ranks import run_ranks


class Writing(Mlp):
    def __init__(self, write, at=0):
        super().__init__()
        self.write, self.at, self.calls = write, at, 0
        self.shift, self.table = nn.Parameter(torch.zeros(7)), nn.Parameter(3 * torch.randn(50, 7))
        self.codes = nn.Parameter(torch.zeros(7), requires_grad=False)
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, x):
        if self.calls == self.at:
            with torch.no_grad():
                self.write(self, x)
        self.calls += 1
        return super().forward(x + self.shift + self.codes + self.table[0])


WRITES = [
    ("parameter shift", 0, lambda model, x: model.shift.data.copy_(x.mean(0))),
    ("parameter shift", 2, lambda model, x: model.shift.copy_(x.mean(0))),
    ("parameter shift", 2, lambda model, x: setattr(model.shift, "data", x.mean(0))),
    ("parameter codes", 2, lambda model, x: model.codes.data.lerp_(x.mean(0), 0.1)),
    ("parameter codes", 2, lambda model, x: model.codes.lerp_(x.mean(0), 0.1)),
    ("parameter table", 2, lambda model, x: F.embedding((x.abs() * 10).long().clamp(max=49), model.table, max_norm=1)),
    ("buffer mean", 0, lambda model, x: model.mean.data.lerp_(x.mean(0), 0.1)),
    ("buffer mean", 2, lambda model, x: setattr(model, "mean", x.mean(0))),
]


def all_reduced(model, x):
    dist.all_reduce(total := x.sum(0))
    model.mean.add_(total)
    model.shift.add_(total / 10)


def writes():
    for number, (name, at, write) in enumerate(WRITES):
        case = Case(partial(Writing, write, at), mlp_batch, F.mse_loss)
        *earlier, last = case.batches([6] * (at + 1))
        with engine_for(case, stage=number % 3, transport="shm") as engine:
            for batch in earlier:
                engine.train_step(*share(batch, engine))
            with pytest.raises(phalanx.UsageError, match=f"{name} differs between ranks 0 and 1"):
                engine.train_step(*share(last, engine))
            assert engine.steps == at
    with engine_for(case, transport="shm", config={"per_rank_buffers": True}) as engine:
        for batch in (*earlier, last):
            engine.train_step(*share(batch, engine))
        assert_close(engine.full_state_dict()["mean"], last[0][:3].mean(0))
    case = Case(partial(Writing, all_reduced), mlp_batch, F.mse_loss)
    with engine_for(case, stage=1, transport="shm") as engine:
        engine.train_step(*share(last, engine))
        assert_close(engine.full_state_dict()["mean"], last[0].sum(0))
    spectral = Case(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(7, 5)), mlp_batch, F.mse_loss)
    check_parity(spectral, [{"stage": 1}], rows=(4, 1, 1, 4, 4))


def test_what_each_rank_writes_from_its_own_samples_is_refused_before_the_update():
    run_ranks(2, writes)


class NormAndActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def batch_norms():
    for norm in (nn.BatchNorm2d, NormAndActivation):
        case = Case(partial(convnet, norm), image_batch, F.cross_entropy)
        check_parity(case, [{"stage": stage, "transport": "shm"} for stage in (0, 3)], rows=(5, 1, 4))
    with engine_for(case, transport="shm", config={"pipeline": {"size": 2}}) as engine:
        with pytest.raises(phalanx.ConfigError, match=r"1 cannot see the whole batch; set it to false"):
            engine.train_step(*case.batches([8])[0])
        engine.model.eval()
        assert not engine.train_step(*case.batches([8])[0]).skipped


def test_batch_norm_sees_all_data_ranks_by_default_or_is_refused():
    run_ranks(2, batch_norms)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(200))

    def forward(self, x):
        return F.dropout(x * self.weight)


def masks(folder):
    def start():
        return start_engine(model := Noisy(), torch.optim.SGD(model.parameters()), transport="shm")

    def draw(engine):
        return engine(torch.ones(1, 200)) == 0

    def script():
        torch.manual_seed(0)
        with start() as first, start() as second:
            found = [draw(first), draw(second)]
            first.zero_grad()
            first.save(folder)
            found.append(draw(first))
            second.load(folder)
            assert torch.equal(draw(second), found[-1])
        with start() as later:
            return torch.cat([*found, draw(later)])

    found, folder = script(), folder / "again"
    assert torch.equal(found, script())
    return found


def test_masks_differ_between_engines_and_after_zero_grad_and_repeat_by_seed(tmp_path):
    assert len(torch.cat(run_ranks(2, masks, tmp_path)).unique(dim=0)) == 8
