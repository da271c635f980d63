"""The script's optimizers and schedulers stay live, and give the weights that they give in one process."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import optim

import phalanx
from phalanx.optim.groups import Method, Optimizers
from phalanx.optim.lamb import Lamb
from support.models import CASES
from support.parity import (
    History,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    plain_update,
    share,
    start_engine,
)
from support.ranks import run_ranks

MLP = CASES["mlp"]


class TrustRatio(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(parameter.detach().norm() / parameter.grad.norm())
        super().step()


def elementwise():
    for make in (
        partial(optim.Adam, weight_decay=0.1, eps=1e-4),
        partial(optim.AdamW, amsgrad=True, eps=1e-4),
        partial(optim.AdamW, lr=torch.tensor(0.01), eps=1e-4),
        partial(optim.Adagrad, initial_accumulator_value=0.3),
        partial(optim.RMSprop, momentum=0.5, eps=1e-2),
        partial(optim.NAdam, eps=1e-4),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    ):
        check_parity(MLP, [{"stage": 1}, {"stage": 3}], make_optimizer=make)


def test_elementwise_optimizers_run_on_shards():
    run_ranks(3, elementwise)


@pytest.mark.parametrize("make", [optim.Adafactor, partial(TrustRatio, lr=0.01)])
def test_other_optimizers_get_whole_tensors(make):
    run_ranks(2, check_parity, MLP, [{"stage": 0}, {"stage": 1}], make_optimizer=make)


def method_for(make):
    parameters = list(MLP.model().parameters())
    return Optimizers(optimizer := make(parameters), None, parameters, in_parts=True).method(optimizer, 0)


def test_a_warm_up_at_rate_zero_does_not_fool_the_probe():
    assert method_for(partial(TrustRatio, lr=0.0)) is Method.AT_OWNERS


def live_settings(stage):
    def prepare():
        """Two optimizers, one of which has already stepped, and a parameter that neither holds yet."""
        model = MLP.model()
        groups = [{"params": model.layers[0].parameters(), "lr": 0.02}, {"params": model.layers[2].parameters()}]
        optimizers = [optim.AdamW(groups, eps=1e-4), optim.SGD(model.layers[4:].parameters(), lr=0.1, momentum=0.9)]
        MLP.loss(model, *MLP.batches([3])[0]).backward()
        optimizers[0].step()
        model.zero_grad()
        return model, optimizers, optim.lr_scheduler.OneCycleLR(optimizers[0], 0.05, total_steps=9)

    def meddle(step, model, optimizers):
        if step == 1:
            optimizers[1].add_param_group({"params": [model.gain], "lr": 0.5})
            optimizers[0].param_groups[1]["weight_decay"] = 0.7

    batches, expected, rates = MLP.batches([5] * 4), History(), []
    model, optimizers, scheduler = prepare()
    for step, batch in enumerate(batches):
        meddle(step, model, optimizers)
        (loss := MLP.loss(model, *batch)).backward()
        optimizers[1].step()
        plain_update(model, optimizers[0], expected, loss)
        rates += scheduler.get_last_lr()[:1]
        scheduler.step()
    model, optimizers, scheduler = prepare()
    with start_engine(model, optimizers, stage=stage, loss_fn=F.mse_loss, scheduler=scheduler) as engine:
        results = []
        for step, batch in enumerate(batches):
            meddle(step, model, optimizers)
            results.append(engine.train_step(*share(batch, engine)))
        assert [result.lr for result in results] == rates
        assert_same_history(history_of(engine, results), expected)


@pytest.mark.parametrize("stage", [0, 3])
def test_groups_rates_schedulers_and_earlier_state_take_effect(stage):
    run_ranks(2, live_settings, stage)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda model: {"optimizer": optim.LBFGS(model.parameters())}, "needs a closure"),
        (lambda model: {"optimizer": optim.SparseAdam(model.parameters())}, "use Adam"),
        (lambda model: {"optimizer": optim.SGD(MLP.model().parameters())}, "not the model's"),
        (lambda model: {"optimizer": [optim.SGD(model.parameters()), optim.SGD([model.gain])]}, "another optimizer"),
        (lambda model: {"optimizer": {"zero": {"stage": 3}}}, "should be a torch.optim.Optimizer"),
        (
            lambda model: {
                "optimizer": (optimizer := optim.SGD(model.parameters())),
                "scheduler": optim.lr_scheduler.ReduceLROnPlateau(optimizer),
            },
            "needs a metric",
        ),
    ],
)
def test_what_cannot_work_is_refused_and_the_model_is_untouched(arguments, message):
    model = MLP.model()
    with pytest.raises(phalanx.UsageError, match=message):
        phalanx.Engine(model, **arguments(model))
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


class FactorsLargeTensors(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if min(parameter.shape, default=0) >= 128:
                parameter.grad.div_(parameter.grad.norm(dim=0))
        super().step()


class TunesItsRate(optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["evidence"] = group.get("evidence", 0) + sum(float(p.grad.abs().sum()) for p in group["params"])
        super().step()


class Averaging(optim.SGD):
    train = eval = lambda self: None


@pytest.mark.parametrize("bounds", [(0.01, 10), (0.01, 0.3), (0.01, 0.02), (1e-4, 1e-3), (50, 100)])
def test_a_trust_ratio_gets_whole_tensors_whatever_its_bounds(bounds):
    assert method_for(partial(Lamb, min_coeff=bounds[0], max_coeff=bounds[1])) is Method.AT_OWNERS


@pytest.mark.parametrize("name", ["SGD", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"])
def test_torchs_elementwise_optimizers_need_no_owners(name):
    assert method_for(getattr(optim, name)) is Method.ON_SHARDS


def test_an_optimizer_that_factors_only_large_tensors_gets_whole_ones():
    assert method_for(FactorsLargeTensors) is Method.AT_OWNERS


@pytest.mark.parametrize("make", [TunesItsRate, Averaging])
def test_optimizers_that_only_look_elementwise_are_refused(make):
    with pytest.raises(phalanx.UsageError, match=make.__name__):
        engine_for(MLP, make, stage=1)
