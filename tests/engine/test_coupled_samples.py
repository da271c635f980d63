"""A loss or a model that couples samples is right or refused, however few samples a micro-batch has."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import phalanx
from support.models import Case
from support.parity import assert_close, check_parity, engine_for, share
from support.ranks import run_ranks

SIZES = (1, 2, 3)


class Net(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(6, 6), function, nn.Linear(6, 4)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        x = self.blocks[0](self.first(x)).tanh()
        return self.last(self.function(self.blocks[1](x)).tanh())


def batch(samples, generator):
    draw = partial(torch.rand, generator=generator)
    mask = draw(samples, 4) > 0.5
    mask[1::3], mask[0, 0] = False, True
    classes = torch.randint(4, (samples,), generator=generator)
    return draw(samples, 6) * 4 - 2, {"y": draw(samples, 4), "mask": mask, "class": classes, "w": draw(samples)}


def errors(y, t):
    return (y - t["y"]).square()


def mse(y, t):
    return errors(y, t).mean()


def entropies(y, t):
    return F.cross_entropy(y, t["class"], reduction="none")


def masked_sum(y, t):
    return (errors(y, t) * t["mask"]).sum()


def logged(y, t):
    loss = mse(y, t)
    assert loss < 100, loss.item()
    return loss if loss.item() > 0 else loss * 0


def damped(loss, threshold):
    return loss if loss < threshold else 0.1 * loss


RIGHT = {
    "normalized weights": lambda y, t: (entropies(y, t) * (t["w"] / t["w"].sum())).sum(),
    "weights over their mean": lambda y, t: (entropies(y, t) * t["w"] / t["w"].mean()).mean(),
    "clamped weights": lambda y, t: (entropies(y, t) * t["w"]).sum() / t["w"].sum().clamp(min=1),
    "length of a selection": lambda y, t: masked_sum(y, t) / max(1, len(t["mask"].nonzero())),
    "count in numpy": lambda y, t: masked_sum(y, t) / max(1, int(t["mask"].numpy().sum())),
    "a count of zero that is only read": lambda y, t: (t["mask"].sum().item(), errors(y, t).sum() / len(y))[1],
    "a loss that is only read": logged,
    "a threshold for each sample": lambda y, t: sum(damped(each.mean(), 0.4) for each in errors(y, t)) / len(y),
}
COUPLED = {
    "class weights": lambda y, t: F.cross_entropy(y, t["class"], 1 / (t["class"].bincount(minlength=4) + 1.0)),
    "mean of classes": lambda y, t: torch.stack(
        [entropies(y, t)[t["class"] == each].mean() for each in t["class"].unique()]
    ).mean(),
    "balance": lambda y, t: mse(y, t) + (y.softmax(1).mean(0) * F.one_hot(y.argmax(1), 4).float().mean(0)).sum(),
    "threshold": lambda y, t: damped(mse(y, t), 20),
    "skips empty samples": lambda y, t: torch.stack(
        [each[mask].mean() for each, mask in zip(errors(y, t), t["mask"], strict=True) if mask.any()] or [y.sum() * 0]
    ).mean(),
    "over its own value": lambda y, t: entropies(y, t).mean() + mse(y, t) / mse(y, t).item(),
}


def require_refusal(case, samples, match, **layout):
    with engine_for(case, **layout) as engine:
        with pytest.raises(phalanx.UsageError, match=match):
            engine.train_step(*share(case.batches([samples])[0], engine))
        assert_close(engine.full_state_dict(), case.model().state_dict())


@pytest.mark.parametrize("name", RIGHT)
def test_weighted_means_equal_one_process_in_tiny_micro_batches(name):
    layouts = [{"config": {"micro_batch_size": size}} for size in SIZES]
    check_parity(Case(Net, batch, RIGHT[name]), layouts, rows=(8, 7, 12))


@pytest.mark.parametrize("size", [*SIZES, 12])
@pytest.mark.parametrize("name", COUPLED)
def test_a_coupled_loss_is_refused_at_any_micro_batch_size(name, size):
    require_refusal(Case(Net, batch, COUPLED[name]), 24, "cannot be put together", config={"micro_batch_size": size})


def test_a_probe_that_saw_no_empty_sample_does_not_settle_the_matter():
    case = Case(Net, batch, COUPLED["skips empty samples"])
    x, target = case.batches([64])[0]
    with engine_for(case, config={"micro_batch_size": 2}) as engine:
        engine.train_step(x, {**target, "mask": torch.ones_like(target["mask"])})
        with pytest.raises(phalanx.UsageError, match="cannot be put together"):
            engine.train_step(x, target)


def centered(x):
    return x - x.mean(0)


def normalized(x):
    return F.batch_norm(x, None, None, training=True)


class OwnLoss(Net):
    def forward(self, x, y):
        return F.mse_loss(super().forward(x), y)


def own_batch(samples, generator):
    x, target = batch(samples, generator)
    return (x, target["y"]), None


@pytest.mark.parametrize("size", [1, 2, 6])
@pytest.mark.parametrize("function", [centered, normalized, lambda x: F.dropout(x / (x.square().mean() + 0.1))])
def test_a_model_that_couples_samples_is_refused(function, size):
    case = Case(partial(Net, function), batch, mse)
    require_refusal(case, 12, "depends on the other samples .* sync_batch_norm", config={"micro_batch_size": size})
    check_parity(Case(partial(Net, centered), batch, mse), [{}], rows=(12,))
    with engine_for(case, config={"micro_batch_size": 6, "sync_batch_norm": False}) as engine:
        engine.train_step(*case.batches([12])[0])


@pytest.mark.parametrize("function", [centered, normalized])
def test_a_model_that_couples_samples_and_returns_its_loss_is_refused(function):
    case = Case(partial(OwnLoss, function), own_batch)
    require_refusal(case, 12, "depends on the other samples", config={"micro_batch_size": 6})
    with engine_for(case, config={"micro_batch_size": 6, "sync_batch_norm": False}) as engine:
        assert not engine.train_step(*case.batches([12])[0]).skipped


def test_a_model_of_single_token_sequences_is_checked_on_two_micro_batches():
    def tokens(samples, generator):
        return torch.randint(50, (samples,), generator=generator), batch(samples, generator)[1]

    case = Case(lambda: nn.Sequential(nn.Embedding(50, 6), Net(centered)), tokens, mse)
    require_refusal(case, 4, "depends on the other samples", config={"micro_batch_size": 1})


def router_statistics(x):
    assert x.softmax(1).mean(0).sum() > 0
    return x


SEPARATE = {
    "transposed": lambda x: centered(x.T).T,
    "instance norm": lambda x: normalized(x.reshape(1, len(x), -1)).reshape_as(x),
    "each sample": lambda x: torch.stack([centered(each) for each in x]),
    "router statistics": router_statistics,
    "shift for stability": lambda x: (x - x.max()).softmax(1),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_a_model_that_only_seems_to_couple_samples_equals_one_process(name):
    layouts = [{"config": {"micro_batch_size": size}} for size in (1, 6)]  # as many samples as features
    check_parity(Case(partial(Net, SEPARATE[name]), batch, mse), layouts, rows=(12, 12))


def test_time_major_sequences_may_be_centered_over_time():
    case, generator = Case(partial(Net, centered), None, F.mse_loss), torch.Generator().manual_seed(0)
    x, y = torch.randn(3, 6, 6, generator=generator), torch.randn(3, 6, 4, generator=generator)
    for parts in (2, 6):
        with engine_for(case) as engine:
            result = engine.train_step(micro_batches=list(zip(x.chunk(parts, 1), y.chunk(parts, 1), strict=True)))
        assert_close(result.loss, F.mse_loss(case.model()(x), y).item())


def pipeline(size):
    return {"transport": "shm", "config": {"pipeline": {"size": 2}, "micro_batch_size": size}}


def two_ranks():
    for function in (centered, normalized):
        case = Case(partial(Net, function), batch, mse)
        require_refusal(case, 8, "depends on the other samples", transport="shm", stage=3)
        with engine_for(case, **pipeline(4)) as engine, pytest.raises(phalanx.UsageError, match="the other samples"):
            engine.train_step(*case.batches([12])[0])
    for function in SEPARATE.values():
        check_parity(
            Case(partial(Net, function), batch, mse),
            [{"transport": "shm", "stage": 3}, pipeline(6), pipeline(4)],
            rows=(12,),
        )
    require_refusal(Case(Net, batch, COUPLED["balance"]), 2, "cannot be put together", transport="shm")
    check_parity(Case(Net, batch, RIGHT["normalized weights"]), [{"transport": "shm"}], rows=(2, 4, 3))


def test_coupled_samples_over_ranks_and_pipeline_stages():
    run_ranks(2, two_ranks)


class TokenLoss(nn.Module):
    """Returns its own loss, from inputs that a probe cannot scale."""

    def __init__(self, reduce):
        super().__init__()
        self.table, self.reduce = nn.Embedding(9, 3), reduce

    def forward(self, tokens):
        return self.reduce((self.table(tokens) * torch.arange(tokens.shape[1])[:, None]).sum(1))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "reduce",
    [
        lambda y: y.square().mean().sqrt(),
        lambda y: y.square().sum(1).topk(1).values.mean(),
        lambda y: (y - y.mean()).square().mean(),
        lambda y: torch.special.entr(y.softmax(1).mean(0)).mean(),
    ],
    ids=["root", "hardest", "centred", "entropy"],
)
def test_a_model_of_tokens_whose_own_loss_couples_samples_is_refused_in_its_first_step(reduce, size):
    torch.manual_seed(0)
    model = TokenLoss(reduce)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with phalanx.Engine(model, optimizer, {"micro_batch_size": size}) as engine:
        with pytest.raises(phalanx.UsageError, match="cannot be put together"):
            engine.train_step(torch.randint(9, (6, 5)))
        assert engine.steps == 0


def keep_a_moving_average():
    kept = {"average": 1.0}

    def normalized_by_average(y, t):
        loss = mse(y, t) / kept["average"]
        kept["average"] = 0.5 * kept["average"] + 0.5 * float(y.detach().square().mean())
        return loss

    case = Case(Net, batch, normalized_by_average)
    require_refusal(case, 12, "what it keeps from the samples", stage=1)
    with engine_for(case, config={"per_rank_buffers": True}) as engine:
        assert not engine.train_step(*share(case.batches([12])[0], engine)).skipped


def test_a_loss_with_a_moving_average_needs_per_rank_buffers():
    run_ranks(2, keep_a_moving_average)
