"""Plain-PyTorch habits either work or raise an error that names the engine's call."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import phalanx
from phalanx import UsageError
from support.models import CASES, Case, Mlp, mlp_batch
from support.parity import STAGES, assert_close, assert_same_history, engine_for, history_of, sgd, share, train_plain
from support.ranks import run_ranks

MLP = CASES["mlp"]
X, Y = MLP.batches([4])[0]


@pytest.fixture(params=[0, 3])
def parts(request):
    model = MLP.model()
    optimizer = sgd(model.parameters())
    config = {"zero": {"stage": request.param}, "device": "cpu"}
    with phalanx.Engine(model, optimizer, config, loss_fn=F.mse_loss) as engine:
        yield engine, model, optimizer


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda engine, model, optimizer: optimizer.step(), r"engine\.step\(\)"),
        (lambda engine, model, optimizer: optimizer.state_dict(), "holds the optimizer's state"),
        (lambda engine, model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1), "clip_grad_norm"),
        (lambda engine, model, optimizer: nn.utils.clip_grad_value_(model.parameters(), 1), "clip_grad_norm"),
        (lambda engine, model, optimizer: model.gain.grad.data.mul_(2), "clip_grad_norm"),
        (lambda engine, model, optimizer: engine(X).sum().backward(), r"engine\.backward"),
        (lambda engine, model, optimizer: (optimizer.zero_grad(), engine.step()), r"engine\.zero_grad"),
        (lambda engine, model, optimizer: engine.train_step(X, Y), "left gradients"),
        (lambda engine, model, optimizer: engine.backward(engine(X).sum(), count=4), "to every engine.backward"),
        (lambda engine, model, optimizer: model.half(), "set `device` and `precision`"),
        (lambda engine, model, optimizer: phalanx.Engine(model), "already belongs to an engine"),
        (lambda engine, model, optimizer: phalanx.Engine(model.layers), "already belongs to an engine"),
    ],
)
def test_a_habit_raises_and_training_goes_on(parts, habit, message):
    engine = parts[0]
    engine.backward(F.mse_loss(engine(X), Y))
    with pytest.raises(UsageError, match=message):
        habit(*parts)
    engine.zero_grad()
    assert_same_history(history_of(engine, [engine.train_step(X, Y)]), train_plain(MLP, [(X, Y)]))


def test_zero_grad_between_steps_is_harmless(parts):
    engine, _, optimizer = parts
    results = []
    for _ in range(2):
        optimizer.zero_grad()
        engine.backward(F.mse_loss(engine(X), Y))
        results.append(engine.step())
    assert_same_history(history_of(engine, results), train_plain(MLP, [(X, Y)] * 2))


def test_a_graph_from_before_an_update_is_refused(parts):
    engine = parts[0]
    stale = engine(X).sum()
    engine.train_step(X, Y)
    with pytest.raises((UsageError, RuntimeError), match=r"weights last changed|inplace operation"):
        engine.backward(stale)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.train_step(X, Y[:3]), r"first dimensions \[3, 4\]"),
        (lambda engine: engine.train_step(), "no samples"),
        (lambda engine: engine.train_step(X, Y, micro_batches=[]), "not both"),
        (lambda engine: engine.train_step(micro_batches=[X]), "should be a pair"),
    ],
)
def test_bad_batches_are_refused(call, message):
    with engine_for(MLP, config={"micro_batch_size": 2}) as engine, pytest.raises(UsageError, match=message):
        call(engine)


@pytest.mark.parametrize(
    ("loss_fn", "target", "message"),
    [
        (None, Y, "no loss_fn"),
        (None, None, r"shape \(4, 5\), which is no scalar"),
        (nn.MSELoss(reduction="none"), Y, r"not a tensor of shape \(4, 5\)"),
        (lambda output, target: output.mean().item(), Y, "not a float"),
        (lambda output, target: output.mean().detach(), Y, "depends on no trainable parameter"),
        (lambda output, target: phalanx.Loss(output.sum(), 1, {"top": 0.5}), Y, "metric 'top' should be a pair"),
    ],
)
def test_bad_losses_are_refused(loss_fn, target, message):
    with engine_for(Case(Mlp, mlp_batch, loss_fn)) as engine, pytest.raises(UsageError, match=message):
        engine.train_step(X, target)


def test_sharded_weights_cannot_be_saved_or_edited_behind_the_engine(tmp_path):
    with engine_for(CASES["gpt2"], stage=3) as engine:
        model, before = engine.model, engine.full_state_dict()
        for habit in (
            model.state_dict,
            model.transformer.h[1].state_dict,
            lambda: model.save_pretrained(tmp_path),
            lambda: pickle.dumps(model.lm_head.weight),
        ):
            with pytest.raises(UsageError, match=r"engine\.full_state_dict"):
                habit()
        for edit in (lambda p: nn.init.zeros_(p), lambda p: p.data.mul_(2)):
            with pytest.raises(UsageError, match="changed in place"):
                edit(model.lm_head.weight)
                engine.full_state_dict()
        assert_close(engine.full_state_dict(), before)
        assert not list(tmp_path.glob("*.safetensors"))


def test_stage_3_keeps_autograds_check_of_in_place_changes():
    with engine_for(Case(Mlp, mlp_batch, lambda out, y: out.exp().add_(1).mean()), stage=3) as engine:  # noqa: SIM117
        with pytest.raises(UsageError, match="in-place"):
            engine.train_step(X, Y)


def edit_between_steps():
    def edit(model):
        model.layers[0].weight.data.clamp_(-0.125, 0.125)
        model.gain.data = torch.tensor(0.25, dtype=model.gain.dtype)
        with torch.no_grad():
            model.layers[4].weight[1] = 0.5

    expected = MLP.model()
    edit(expected)
    for stage in STAGES[:3]:
        for precision in ("fp32", "bf16"):
            still = lambda parameters: torch.optim.SGD(parameters, lr=0.0)  # noqa: E731
            with engine_for(MLP, still, stage=stage, config={"precision": precision}) as engine:
                edit(engine.model)
                engine.train_step(*share((X, Y), engine))
                state = engine.full_state_dict()
            torch.testing.assert_close(state["layers.4.weight"], expected.layers[4].weight, rtol=0, atol=0)
            assert state["gain"] == 0.25
            assert torch.equal(state["layers.0.weight"].bfloat16(), expected.layers[0].weight.bfloat16())


def test_edits_of_whole_parameters_reach_the_masters():
    run_ranks(3, edit_between_steps)


def tied_by_data():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "complex"),
        (lambda: nn.Embedding(2, 2, max_norm=1), "max_norm"),
        (tied_by_data, "0.weight and 1.weight share memory"),
        (lambda: F.relu, "should be a torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_trained_correctly_are_refused(build, message):
    with pytest.raises(UsageError, match=message):
        phalanx.Engine(build())


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_torchscript_module_trains_where_its_parameters_stay_whole(recomputes):
    case = Case(lambda: nn.Sequential(torch.jit.script(nn.Linear(7, 5)), nn.Tanh()), mlp_batch, F.mse_loss)
    batches = case.batches([3, 4])
    with engine_for(case, stage=2, config={"activation_checkpointing": recomputes}) as engine:
        history = history_of(engine, [engine.train_step(*batch) for batch in batches])
    assert_same_history(history, train_plain(case, batches))


def disagreeing_ranks():
    rank = dist.get_rank()
    with pytest.raises(UsageError, match=r"parameter weight is \(2, 3\) .* on rank 0 and \(3, 3\) .* on rank 1"):
        phalanx.Engine(nn.Linear(3, 2 + rank))
    with pytest.raises(UsageError, match="the setting zero"):
        phalanx.Engine(nn.Linear(3, 2), config={"zero": {"stage": rank}})
    with engine_for(MLP, stage=3, config={"micro_batch_size": 1}) as engine:
        with pytest.raises(
            UsageError, match=r"rank 0 is at engine.full_state_dict\(\) while rank 1 is at engine.train"
        ):
            engine.train_step(X, Y) if rank else engine.full_state_dict()
        with pytest.raises(UsageError, match="on rank 1: the batch cannot be split"):
            engine.train_step(X, Y[: 4 - rank])
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            engine.train_step(micro_batches=[(X, Y), (X[:, :3], Y)])
        if rank == 0:
            assert_close(engine.model.gain.item(), 1.5)  # rank 1 serves the read from inside its next call
        result = engine.train_step(*share((X, Y), engine))
        assert_same_history(history_of(engine, [result]), train_plain(MLP, [(X, Y)]))


def test_ranks_that_disagree_are_all_told_and_can_go_on():
    run_ranks(2, disagreeing_ranks)


def lose_a_rank(transport):
    engine = engine_for(MLP, stage=3, transport=transport)
    engine.train_step(X, Y)
    if engine.rank == 1:
        engine.model.layers[2].register_forward_hook(lambda *_: os._exit(9))
    with pytest.raises(phalanx.ClusterError, match=r"rank 0.*(gather|reduction) of"), engine:
        engine.train_step(X, Y)


@pytest.mark.parametrize("transport", ["shm", "torch"])
def test_a_rank_that_dies_in_a_step_is_an_error_on_the_others(transport):
    assert run_ranks(2, lose_a_rank, transport, may_die=True)[1].exit_code == 9
