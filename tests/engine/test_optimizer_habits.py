"""What a script does to gradients and optimizer state either equals one process or is refused."""

import copy
from collections import defaultdict

import pytest
import torch

import phalanx
from support.models import CASES
from support.parity import adamw, assert_close, engine_for, share
from support.ranks import run_ranks

MLP = CASES["mlp"]
NONLINEAR = {
    "clamp": lambda p: lambda grad: grad.clamp(-1, 1),
    "clamp in place": lambda p: lambda grad: grad.clamp_(-1, 1),
    "decay": lambda p: lambda grad: grad + 0.1 * p.detach(),
    "normalize": lambda p: lambda grad: grad / grad.norm(),
    "positive part": lambda p: torch.relu,
}
EDITS = {
    "clear": lambda optimizer, p: optimizer.state.clear(),
    "loop": lambda optimizer, p: [state.clear() for state in optimizer.state.values()],
    "index": lambda optimizer, p: optimizer.state[p]["exp_avg"].zero_(),
    "pop": lambda optimizer, p: optimizer.state.pop(p, None),
    "assign": lambda optimizer, p: optimizer.state.__setitem__(p, {}),
}


def train_with_hooks():
    batch = MLP.batches([6])[0]
    for stage in (0, 3):
        for name, make in NONLINEAR.items():
            with engine_for(MLP, stage=stage) as engine:
                before, parameter = engine.full_state_dict(), next(engine.model.parameters())
                handle = parameter.register_hook(make(torch.ones(parameter.shape)))
                with pytest.raises(phalanx.UsageError, match=r"hook on .* is not linear"):
                    engine.train_step(*share(batch, engine))
                assert_close(engine.full_state_dict(), before, name)
                handle.remove()
                seen = []
                parameter.register_hook(seen.append)
                engine.train_step(*share(batch, engine))
                assert len(seen) == 1, "a hook that only looks is never tried"


def test_a_nonlinear_gradient_hook_is_refused_before_the_update():
    run_ranks(2, train_with_hooks)


def test_a_nonlinear_hook_that_sees_the_whole_gradient_equals_plain_pytorch():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 1), torch.randn(6, 4), torch.randn(6, 1)
    plain, loss_fn = copy.deepcopy(model), torch.nn.MSELoss()
    for each in (model, plain):
        each.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    with phalanx.Engine(
        model, torch.optim.SGD(model.parameters(), lr=1), {"device": "cpu", "precision": "fp32"}
    ) as engine:
        engine.backward(loss_fn(engine(x), y))
        engine.step()
    loss_fn(plain(x), y).backward()
    assert_close(model.weight.detach(), plain.weight.detach() - plain.weight.grad)


def edit_the_state():
    model, batch = MLP.model(), MLP.batches([6])[0]
    optimizer, parameter = adamw(model.parameters()), next(model.parameters())
    with phalanx.Engine(model, optimizer, {"device": "cpu", "zero": {"stage": 3}}, loss_fn=MLP.loss_fn) as engine:
        assert list(optimizer.state.values()) == [], "there is nothing to lose before the first update"
        engine.train_step(*share(batch, engine))
        for edit in EDITS.values():
            with pytest.raises(phalanx.UsageError, match="holds the optimizer state in shards"):
                edit(optimizer, parameter)
        optimizer.state = defaultdict(dict)
        with pytest.raises(phalanx.UsageError, match="holds the optimizer state in shards"):
            engine.train_step(*share(batch, engine))
        engine.train_step(*share(batch, engine))
    assert type(optimizer.state) is defaultdict


def test_an_edit_of_the_optimizer_state_is_refused():
    run_ranks(2, edit_the_state)


def test_a_script_that_also_steps_the_engines_scheduler_is_refused(recwarn):
    model, batch = MLP.model(), MLP.batches([6])[0]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := adamw(model.parameters()), 1)
    with phalanx.Engine(model, optimizer, {"device": "cpu"}, loss_fn=MLP.loss_fn, scheduler=scheduler) as engine:
        engine.train_step(*batch)
        engine.train_step(*batch)
        assert not recwarn
        scheduler.step()
        with pytest.raises(phalanx.UsageError, match="the engine also steps"):
            engine.train_step(*batch)
        assert engine.steps == 2


def test_discarded_gradients_of_a_nonlinear_hook_do_not_refuse_the_next_step():
    model, (x, y) = MLP.model(), MLP.batches([6])[0]
    with phalanx.Engine(model, adamw(model.parameters()), {"device": "cpu"}, loss_fn=MLP.loss_fn) as engine:
        hook = next(model.parameters()).register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        engine.backward(engine(x).square().mean())
        engine.zero_grad()
        hook.remove()
        assert not engine.train_step(micro_batches=[(x[:3], y[:3]), (x[3:], y[3:])]).skipped
