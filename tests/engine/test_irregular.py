"""Models whose ranks do not all run the same modules in the same order."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.models import CASES, ROUTED, Case, mlp_batch
from support.parity import (
    STAGES,
    History,
    adamw,
    assert_close,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    plain_update,
    sgd,
    share,
    start_engine,
    train_plain,
)
from support.ranks import run_ranks


def follow_routes(steps, transport, make_optimizer=sgd):
    """`steps[step][rank]` lists the route of each micro-batch."""
    torch.manual_seed(1)
    steps = [[[((torch.randn(2, 5), route), torch.randn(2, 5)) for route in r] for r in step] for step in steps]
    model, expected = ROUTED.model(), History()
    optimizer = make_optimizer(model.parameters())
    for step in steps:
        loss = torch.stack([F.mse_loss(model(*inputs), y) for mine in step for inputs, y in mine]).mean()
        loss.backward()
        plain_update(model, optimizer, expected, loss)
    for stage in STAGES:
        with engine_for(ROUTED, make_optimizer, stage=stage, transport=transport) as engine:
            results = [engine.train_step(micro_batches=step[engine.rank]) for step in steps]
            assert_same_history(history_of(engine, results), expected, f"stage {stage}")


@pytest.mark.parametrize("transport", ["strict", "shm", "torch"])
def test_hazard_4_ranks_run_two_modules_in_opposite_orders(transport):
    run_ranks(2, follow_routes, [[["01"], ["10"]], [["10"], ["01"]], [["0123"], ["3210"]]], transport)


def test_hazard_5_an_expert_that_no_rank_used_gets_no_decay_and_no_step():
    run_ranks(2, follow_routes, [[["0"], ["1"]], [["2"], ["0"]], [["1"], ["1"]]], "strict", adamw)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 24))])
def test_random_orders_repeats_and_numbers_of_micro_batches(seed):
    draw = random.Random(seed)

    def routes(least):
        return ["".join(draw.choices("012345", k=draw.randint(1, 6))) for _ in range(draw.randint(least, 3))]

    run_ranks(3, follow_routes, [[routes(0), routes(1), routes(0)] for _ in range(4)], ("strict", "shm")[seed % 2])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Unruly(nn.Module):
    """Reads weights outside their modules, keeps views of them, and checkpoints by itself in both ways."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 5)
        self.stem = nn.Linear(7, 6)
        self.attention = nn.MultiheadAttention(6, 2)
        self.recurrent = nn.GRU(6, 6)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.shared = nn.Linear(6, 6)
        self.unused = nn.Linear(3, 3)
        self.table = nn.Embedding(4, 6)
        self.gains = nn.ParameterList([torch.rand(6) + 0.5, nn.Parameter(torch.rand(6) + 0.5, requires_grad=False)])

    def forward(self, x):
        kept = self.head.weight.T
        x = F.linear(x, self.stem.weight, self.stem.bias) + self.table.weight[1]
        x = x + self.attention(x[None], x[None], x[None])[0][0] + self.recurrent(x[None])[0][0]
        for reentrant in (True, False, True):
            x = checkpoint(self.middle, x, use_reentrant=reentrant)
        return Scale.apply(x, self.gains[0]) @ kept + self.head.bias

    def middle(self, x):
        return self.shared(self.frozen(Scale.apply(x, self.gains[1])).tanh()) + self.stem.bias + self.table.weight[0]


def test_parameters_read_anywhere_frozen_or_unused():
    layouts = [{"stage": stage, "config": {"micro_batch_size": 2}} for stage in STAGES]
    run_ranks(2, check_parity, Case(Unruly, mlp_batch, F.mse_loss), layouts)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 5, sparse=dist.is_initialized())

    def forward(self, x):
        return self.table((x > 0).sum(1))


def test_sparse_gradients_equal_dense_ones():
    case = Case(Sparse, mlp_batch, F.mse_loss)
    for history in run_ranks(2, train_sparse, case):
        assert_same_history(history, train_plain(case, case.batches([9, 7])))


def train_sparse(case):
    with engine_for(case, stage=3, config={"micro_batch_size": 2}) as engine:
        return history_of(engine, [engine.train_step(*share(batch, engine)) for batch in case.batches([9, 7])])


def penalty_outside_forward():
    case = CASES["mlp"]
    batches, model, expected = case.batches([4, 4]), case.model(), History()
    optimizer = sgd(model.parameters())

    def loss_of(forward, model, x, y):
        return F.mse_loss(forward(x), y) + F.mse_loss(forward(-x), y) + sum(p.pow(2).sum() for p in model.parameters())

    for batch in batches:
        (loss := loss_of(model, model, *batch)).backward()
        plain_update(model, optimizer, expected, loss)
    with engine_for(case, stage=3) as engine:
        results = []
        for batch in batches:
            engine.backward(loss_of(engine, engine.model, *share(batch, engine)))
            results.append(engine.step())
        assert_same_history(history_of(engine, results), expected)


def test_a_manual_loss_may_run_the_model_twice_and_read_its_weights():
    run_ranks(2, penalty_outside_forward)


def generate_between_steps():
    case, prompt = CASES["gpt2"], torch.tensor([[3, 1, 4]])
    settings = dict(do_sample=False, eos_token_id=None, max_new_tokens=(2, 9)[dist.get_rank()])
    with engine_for(case, stage=3, config={"activation_checkpointing": True}) as engine:
        for batch in case.batches([4, 4]):
            engine.train_step(*share(batch, engine))
            tokens = engine.model.generate(prompt, **settings)
            dist.barrier()  # no rank is still waiting to be served
            plain = case.model()
            plain.load_state_dict(engine.full_state_dict())
            assert torch.equal(tokens, plain.generate(prompt, **settings))


def test_hazard_7_generate_with_different_lengths_and_training_goes_on():
    run_ranks(2, generate_between_steps)


def teacher_and_student():
    case = CASES["mlp"]
    x, plain_teacher = case.batches([1])[0][0], case.model(seed=7)
    model, expected = case.model(), History()
    (loss := F.mse_loss(model(x), plain_teacher(x).detach())).backward()
    plain_update(model, sgd(model.parameters()), expected, loss)
    with start_engine(case.model(seed=7), stage=3) as teacher, engine_for(case, stage=3) as student:
        mine = share(x, student)
        assert_same_history(history_of(student, [student.train_step(mine, teacher.predict(mine))]), expected)
        assert_close(teacher(x), plain_teacher(x))
    assert all(parameter.requires_grad for parameter in teacher.model.parameters())


def test_two_engines_in_one_process():
    run_ranks(2, teacher_and_student)


def changing_order():
    with engine_for(ROUTED, stage=3) as engine, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        rounds = []
        for route in ("543210", "543210", "012345", "012345", "543210"):
            before = engine._collectives.extra_rounds
            engine.train_step((torch.randn(2, 5), route), torch.randn(2, 5))
            rounds.append(engine._collectives.extra_rounds > before)
    assert rounds == [True, False, True, False, False]
    assert ["extra rounds" in str(warning.message) for warning in said] == [True] * engine.is_main


def test_an_order_is_learned_once_and_extra_rounds_are_reported():
    run_ranks(2, changing_order)
