"""A loss_fn that returns a bare scalar gives the gradient of the whole batch, or is refused once the batch is split."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import phalanx
from phalanx.model.losses import probe
from support.gpus import on_gpus
from support.models import CASES, Case, Mlp, mlp_batch
from support.parity import assert_close, assert_same_history, check_parity, engine_for, history_of, share, train_plain
from support.ranks import run_ranks

SPLIT = [{"transport": "shm"}, {"stage": 3, "transport": "shm", "config": {"micro_batch_size": 1}}]
PIPELINE = {"transport": "shm", "config": {"pipeline": {"size": 2}, "micro_batch_size": 2}}
BATCH_SIZES = (8, 5, 2)


def masked_batch(samples, generator):
    """Positive targets are the labelled ones. Samples have very different numbers of them, and the first has none."""
    x, y = mlp_batch(samples, generator)
    y = y + torch.randn(samples, 1, generator=generator)
    y[0], y[-1, 0] = -y[0].abs(), 1.0
    return x, y


def errors(y, t):
    return (y - t).square() / 20


def masked(y, t):
    return errors(y, t) * (t > 0)


def classes(t):
    return torch.where(t[:, 0] > 0, t.argmax(1), -100)


def accumulated(y, t):
    loss = y.new_zeros(1)
    loss += errors(y, t).mean()
    loss += masked(y, t).sum() / (t > 0).sum()
    loss *= 0.5
    return loss


def only_if_labelled(y, t):
    return errors(y, t)[t > 0].mean() if (t > 0).any() else y.sum() * 0


def term_if_labelled(y, t):
    extra = errors(y, t)[t > 0].mean() if (t > 0).any() else 0
    return extra + F.l1_loss(y, t)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum() / 20

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] / 10


LOSSES = {
    "sum": lambda y, t: errors(y, t).sum(),
    "half a sum": lambda y, t: F.mse_loss(y, t, reduction="sum") / 2 / 10,
    "sum over len": lambda y, t: errors(y, t).sum() / len(y),
    "sum times 1 / len": lambda y, t: errors(y, t).sum() * (1 / len(y)),
    "divided before the sum": lambda y, t: (errors(y, t) / len(y)).sum(),
    "mean times len": lambda y, t: errors(y, t).mean() * len(y),
    "mean of sums": lambda y, t: errors(y, t).sum(1).sqrt().mean(),
    "sum of means": lambda y, t: errors(y, t).mean(1).sum(),
    "mean over samples first": lambda y, t: errors(y, t).mean(0).sum(),
    "squared norm": lambda y, t: (y - t).norm() ** 2 / 20,
    "selected": lambda y, t: F.mse_loss(y[t > 0], t[t > 0]),
    "over a mask's sum": lambda y, t: masked(y, t).sum() / (t > 0).sum(),
    "clamped count": lambda y, t: masked(y, t).sum() / (t > 0).float().sum().clamp(min=1),
    "count and epsilon": lambda y, t: masked(y, t).sum() / ((t > 0).sum() + 1e-8),
    "count as a number": lambda y, t: masked(y, t).sum() / max((t > 0).sum().item(), 1),
    "Python's max": lambda y, t: masked(y, t).sum() / max((t > 0).sum(), 1),
    "reciprocal": lambda y, t: masked(y, t).sum() * (1 / (t > 0).sum().clamp_min(1)),
    "normalised weights": lambda y, t: (errors(y, t) * ((t > 0) / (t > 0).sum())).sum(),
    "mean over mean": lambda y, t: masked(y, t).mean() / (t > 0).float().mean(),
    "soft weights": lambda y, t: (errors(y, t) * t.abs()).sum() / t.abs().sum(),
    "nanmean": lambda y, t: errors(y, t).masked_fill(t <= 0, torch.nan).nanmean(),
    "scaled cross-entropy": lambda y, t: 0.5 * F.cross_entropy(y, classes(t)),
    "batchmean": lambda y, t: F.kl_div(y.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "two counts": lambda y, t: F.cross_entropy(y, classes(t)) + 0.3 * F.mse_loss(y, t),
    "sum and mean": lambda y, t: errors(y, t).sum() - y.mean() + 1,
    "sum and masked mean": lambda y, t: errors(y, t).sum() + F.l1_loss(y[t > 0], t[t > 0]),
    "stacked": lambda y, t: torch.stack([F.mse_loss(y, t), F.l1_loss(y[t > 0], t[t > 0])]).mean(),
    "in place": accumulated,
    "only if labelled": only_if_labelled,
    "a term if labelled": term_if_labelled,
    "loop over samples": lambda y, t: sum(errors(a, b).sum().sqrt() for a, b in zip(y, t, strict=True)) / len(y),
    "autograd function": lambda y, t: Squares.apply(y - t),
}


def check(case, layouts, name):
    try:
        check_parity(case, layouts, rows=BATCH_SIZES)
        batch = case.batches([7])[0]
        with engine_for(case, **layouts[-1]) as engine:
            assert_close(engine.eval_step(*share(batch, engine)).loss, case.loss(case.model(), *batch).item())
    except Exception as error:
        raise AssertionError(f"{name}: {error}") from error


def ordinary_losses():
    for name, loss_fn in LOSSES.items():
        check(Case(Mlp, masked_batch, loss_fn), SPLIT, name)
    for name in ("sum", "selected", "two counts", "sum and masked mean"):
        check(Case(Mlp, masked_batch, LOSSES[name]), [PIPELINE], name)


def test_sums_masked_means_and_several_terms_equal_one_process():
    run_ranks(2, ordinary_losses)


def test_a_loss_too_large_for_a_probe_is_read_from_its_trace(monkeypatch):
    monkeypatch.setattr(probe, "_MAX_ELEMENTS", 0)
    for name in (
        "half a sum",
        "sum over len",
        "divided before the sum",
        "count as a number",
        "two counts",
        "loop over samples",
    ):
        check(Case(Mlp, masked_batch, LOSSES[name]), [{"config": {"micro_batch_size": 3}}], name)


class OwnLoss(Mlp):
    def __init__(self, loss_fn):
        super().__init__()
        self.loss_fn, self.log_variance = loss_fn, nn.Parameter(torch.tensor(0.3))

    def forward(self, x, t):
        penalty = sum(parameter.square().sum() for parameter in self.layers[0].parameters()) / 100
        return self.loss_fn(super().forward(x), t) * (-self.log_variance).exp() + self.log_variance + penalty


class OwnCase(Case):
    def loss(self, model, inputs, target):
        return model(*inputs)


def own(loss_fn):
    return OwnCase(partial(OwnLoss, loss_fn), lambda *arguments: (masked_batch(*arguments), None))


def own_losses():
    from transformers import BertForPreTraining

    for name in ("sum", "half a sum", "sum over len", "selected", "two counts"):
        check(own(LOSSES[name]), SPLIT, name)

    def batch(samples, generator):
        following = torch.randint(2, (samples,), generator=generator)
        return {**CASES["bert"].batch(samples, generator)[0], "next_sentence_label": following}, None

    config = CASES["bert"].model().config
    check(Case(lambda: BertForPreTraining(config), batch), [SPLIT[1], PIPELINE], "two heads")


def test_a_models_own_loss_may_be_a_sum_or_have_several_terms():
    run_ranks(2, own_losses)


COUPLED = {
    "contrastive": lambda y, t: F.cross_entropy(y @ t.T, torch.arange(len(y))),
    "root of a mean": lambda y, t: F.mse_loss(y, t).sqrt(),
    "dice": lambda y, t: 1 - (y.sigmoid() * (t > 0)).sum() / (y.sigmoid().sum() + (t > 0).sum()),
    "largest error": lambda y, t: errors(y, t).max(),
    "centred": lambda y, t: F.mse_loss(y - y.mean(0), t),
    "masked mean of each column": lambda y, t: (masked(y, t).sum(0) / (t > 0).sum(0).clamp(min=1)).mean(),
    "halves": lambda y, t: -F.logsigmoid(y[: len(y) // 2] - y[len(y) // 2 :]).mean(),
}


def neighbours(y, t):
    return -F.logsigmoid(y[0::2] - y[1::2]).mean()


def require_refusal(case, **layout):
    with engine_for(case, transport="shm", **layout) as engine:
        # Without gradients, a ratio of two sums can be put together.
        for call in [engine.train_step] if case.loss_fn is COUPLED["dice"] else [engine.train_step, engine.eval_step]:
            with pytest.raises(phalanx.UsageError, match=r"cannot be put together .* return a pair"):
                call(*share(case.batches([12])[0], engine))
        assert_close(engine.full_state_dict(), case.model().state_dict())


def coupled_losses():
    for name, loss_fn in COUPLED.items():
        require_refusal(case := Case(Mlp, masked_batch, loss_fn))
        if name != "halves":
            require_refusal(case, config={"micro_batch_size": 1})
        check_parity(case, [{"transport": "shm", "config": {"data_size": 1}}], rows=(4,))
    require_refusal(Case(Mlp, masked_batch, COUPLED["contrastive"]), config=PIPELINE["config"])
    require_refusal(own(COUPLED["contrastive"]))
    pairs = Case(Mlp, masked_batch, neighbours)
    for size in (1, 3):
        require_refusal(pairs, config={"micro_batch_size": size})
    check_parity(pairs, [{"transport": "shm", "config": {"micro_batch_size": 2}}], rows=(12, 8))
    contrastive, (x, t) = COUPLED["contrastive"], pairs.batches([8])[0]
    with engine_for(replace(pairs, loss_fn=lambda y, t: (contrastive(y, t) * len(y), len(y)))) as engine:
        parts = [contrastive(pairs.model()(x), t).item() for x, t in zip(x.chunk(2), t.chunk(2), strict=True)]
        assert_close(engine.train_step(*share((x, t), engine)).loss, sum(parts) / 2)


def test_a_loss_that_couples_samples_is_refused_once_the_batch_is_split():
    run_ranks(2, coupled_losses)


def test_probes_and_second_runs_leave_no_trace_in_the_script():
    seen, total = [], torch.zeros(())

    def loss_fn(y, t):
        seen.append(len(y))
        total.add_(len(y))
        return LOSSES["two counts"](y + torch.randn(y.shape[1]), t)

    case = Case(lambda: nn.Sequential(nn.BatchNorm1d(7), Mlp()), masked_batch, loss_fn)
    with engine_for(case, config={"micro_batch_size": 4, "sync_batch_norm": False}) as engine:
        torch.manual_seed(1)
        for batch in case.batches([8, 7]):
            engine.train_step(*batch)
        assert (seen, total, engine.model[0].num_batches_tracked) == ([4, 4, 4, 3], 15, 4)
        drawn = torch.randn(5)
    torch.manual_seed(1)
    assert torch.equal(drawn, [torch.randn(5) for _ in range(5)][-1])


def test_a_mean_over_sequences_of_different_lengths_counts_their_elements():
    case, generator = Case(Mlp, None, F.mse_loss), torch.Generator().manual_seed(0)
    pieces = [[part[None] for part in mlp_batch(length, generator)] for length in (2, 9, 4)]
    whole = [torch.cat(parts, 1) for parts in zip(*pieces, strict=True)]
    with engine_for(case) as engine:
        assert_same_history(history_of(engine, [engine.train_step(micro_batches=pieces)]), train_plain(case, [whole]))


def test_terms_stay_the_same_while_python_specializes_the_bytecode():
    def loss_fn(y, t):
        return sum(F.l1_loss(y[:, column], t[:, column]) for column in range(5))

    check_parity(Case(Mlp, mlp_batch, loss_fn), [{"config": {"micro_batch_size": 1}}], rows=(40,))


def on_cuda():
    for name in ("sum", "over a mask's sum", "clamped count", "two counts"):
        check_parity(Case(Mlp, masked_batch, LOSSES[name]), [{"stage": 2, "transport": "torch"}], device="cuda")
    for name in ("sum over len", "clamped count", "scaled cross-entropy", "sum and mean"):
        case, config = Case(Mlp, masked_batch, LOSSES[name]), {"device": "cuda", "micro_batch_size": 2}
        with engine_for(case, transport="torch", config=config) as engine:
            first, second = (share(batch, engine) for batch in case.batches([8 * engine.data_size, 8]))
            engine.train_step(*first)  # with enough samples for the probes
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    engine.train_step(*second)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1, name


@pytest.mark.gpu
def test_a_traced_loss_is_right_on_cuda_and_adds_no_wait():
    on_gpus("nccl", on_cuda)
