"""A buffer that one submodule changes in `forward` works in a pipeline, once the script chooses the micro-batches."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from odd_models import WIDTH, Three
from test_dataflow import case_of
from torch import nn

import phalanx
from support.parity import assert_close, check_parity, engine_for, sgd
from support.ranks import run_ranks


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(WIDTH))

    def forward(self, x):
        self.level += 1
        return x * (1 + 0.1 * self.level)


class RunningMean(Counter):
    def forward(self, x):
        self.level = 0.9 * self.level + 0.1 * x.detach().mean(0)
        return x - self.level


def instance_norm():
    return nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten())


def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))


LAYERS = (Counter, RunningMean, instance_norm, spectral_norm)
PIPELINE = {"size": 2, "split": ["c"]}


def model_with(layer):
    model = Three()
    model.a = nn.Sequential(model.a, layer())
    return model


def case_with(layer):
    """The engine probes a loss that is not torch's own, and saves and restores all buffers around that."""
    return replace(
        case_of(partial(model_with, layer)), loss_fn=lambda output, target: (output - target).square().mean()
    )


def chosen_micro_batches():
    for layer in LAYERS:
        case = case_with(layer)
        check_parity(case, [{"config": {"pipeline": PIPELINE, "micro_batch_size": 4}}], rows=(4, 3))
        batches, model = case.batches([4, 4]), case.model()
        optimizer = sgd(model.parameters())
        with engine_for(case, config={"pipeline": PIPELINE, "micro_batch_size": 2}) as engine:
            for x, target in batches:
                engine.train_step(x, target)
                for part in zip(x.chunk(2), target.chunk(2), strict=True):
                    (case.loss(model, *part) / 2).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert_close(engine.full_state_dict(), model.state_dict())


def test_a_buffer_that_one_submodule_changes_follows_gradient_accumulation():
    run_ranks(2, chosen_micro_batches)


class Rewriting(Counter):
    def forward(self, x):
        return x + self.level.clamp_(min=0)


def micro_batches_that_the_engine_chose():
    for layer in LAYERS:
        case = case_with(layer)
        (batch,) = case.batches([4])
        with engine_for(case, config={"pipeline": PIPELINE}) as engine:
            before = engine.full_state_dict()
            with pytest.raises(phalanx.UsageError, match=r"forward changes buffer a\.1\..*set micro_batch_size"):
                engine.train_step(*batch)
            assert_close(engine.full_state_dict(), before)
            engine.train_step(micro_batches=[batch])
        with engine_for(case, config={"pipeline": PIPELINE, "per_rank_buffers": True}) as engine:
            engine.train_step(*batch)
    check_parity(case_with(Rewriting), [{"config": {"pipeline": PIPELINE}}], rows=(4, 3))


def test_a_buffer_may_not_change_once_for_each_micro_batch_unasked():
    run_ranks(2, micro_batches_that_the_engine_chose)
