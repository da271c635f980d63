"""A step's gradient is that of total sum / total count, however samples and labels fall on the ranks."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import phalanx
from support.models import CASES, VOCABULARY, Case, Mlp, mlp_batch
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


def labelled(counts):
    tokens = torch.randint(VOCABULARY, (len(counts), 31), generator=torch.Generator().manual_seed(sum(counts)))
    ignored = torch.arange(31) > torch.tensor(counts)[:, None]
    return {"input_ids": tokens, "labels": tokens.masked_fill(ignored, -100)}, None


def uneven_labels():
    case, batches = CASES["llama"], [labelled([1, 30, 7, 0]), labelled([0, 0, 0, 0]), labelled([0, 0, 3, 9])]
    expected = train_plain(case, batches[::2])
    for stage in STAGES:
        model = case.model()
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        engine = start_engine(model, optimizer, stage=stage, scheduler=scheduler, config={"micro_batch_size": 1})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            first, empty, last = (engine.train_step(*share(batch, engine)) for batch in batches)
        assert (first.count, first.skipped, last.count) == (38, False, 12)
        assert (empty.loss, empty.count, empty.grad_norm, empty.skipped) == (0, 0, 0, True)
        assert ["step 2 was skipped" in str(warning.message) for warning in caught] == [True] * engine.is_main
        assert (engine.steps, scheduler.last_epoch) == (3, 2)
        assert_same_history(history_of(engine, [first, last]), expected, f"stage {stage}")


@pytest.mark.parametrize("ranks", [1, 2])
def test_hazard_1_micro_batches_with_few_or_no_labels(ranks):
    run_ranks(ranks, uneven_labels)


def short_last_batch():
    case = CASES["mlp"]
    inputs, targets = case.batches([13])[0]
    expected = train_plain(case, 2 * list(zip(inputs.split(6), targets.split(6), strict=True)))
    for stage in STAGES:
        with engine_for(case, stage=stage, config={"micro_batch_size": 1}) as engine:
            loader = engine.loader(torch.utils.data.TensorDataset(inputs, targets), batch_size=6)
            results = [engine.train_step(x, y) for _ in range(2) for x, y in loader]
            assert [result.count for result in results] == [6, 6, 1] * 2
            assert_same_history(history_of(engine, results), expected, f"stage {stage}")


def test_hazard_2_the_last_update_of_an_epoch_has_fewer_samples():
    run_ranks(3, short_last_batch)


def three_backward_calls(transport):
    case = CASES["gpt2"]
    model, expected = case.model(), History()
    optimizer, ranks = sgd(model.parameters()), dist.get_world_size()
    steps = [case.batches([ranks] * 3 * (step + 1))[-3:] for step in range(3)]

    def samples(batch):
        return [({key: value[[rank]] for key, value in batch[0].items()}, None) for rank in range(ranks)]

    for batches in steps:
        loss = sum(case.loss(model, *sample) for batch in batches for sample in samples(batch)) / ranks
        loss.backward()
        plain_update(model, optimizer, expected, loss)
    for stage in STAGES:
        with engine_for(case, stage=stage, transport=transport) as engine:
            engine.backward(engine(**steps[0][0][0]).loss)
            engine.zero_grad()
            results = []
            for batches in steps:
                for batch in batches:
                    engine.backward(engine(**share(batch, engine)[0]).loss)
                results.append(engine.step())
            assert_same_history(history_of(engine, results), expected, f"stage {stage}")


@pytest.mark.parametrize("transport", ["strict", "shm"])
def test_hazard_3_backward_calls_add_up(transport):
    run_ranks(2, three_backward_calls, transport)


def uneven_loaders():
    case, rank = CASES["mlp"], dist.get_rank()
    batches = case.batches([6, 6, 6, 4])
    mine = [(x.split(2)[rank], y.split(2)[rank]) for x, y in batches if 2 * rank < len(x)]
    assert len(mine) == (4, 4, 3)[rank]
    expected, (x, y) = train_plain(case, batches), case.batches([7])[0]
    trained = case.model()
    trained.load_state_dict(expected.state)

    def automatic(engine, inputs, target):
        return engine.train_step(inputs, target)

    def counted(engine, inputs, target):
        if len(inputs):
            engine.backward(F.mse_loss(engine(inputs), target, reduction="sum"), count=target.numel())
        return engine.step()

    def averaged(engine, inputs, target):
        if len(inputs):
            engine.backward(F.mse_loss(engine(inputs), target))
        return engine.step()

    for stage in STAGES:
        for step in (automatic, counted, averaged):
            with engine_for(case, stage=stage, config={"micro_batch_size": 2}) as engine:
                results = [step(engine, *batch) for batch in engine.batches(mine)]
                assert_same_history(history_of(engine, results), expected, f"stage {stage}, {step.__name__}")
                evaluated = engine.eval_step(*share((x, y), engine))
                assert evaluated.count == 7
                assert_close(evaluated.loss, F.mse_loss(trained(x), y).item())
                assert_close(engine.predict(share(x, engine)), trained(share(x, engine)))


def test_hazard_8_ranks_hold_different_numbers_of_batches():
    run_ranks(3, uneven_loaders)


def class_batch(samples, generator):
    targets = torch.randint(-1, 5, (samples,), generator=generator)
    targets[-1] = 3
    return mlp_batch(samples, generator)[0], targets


def probability_batch(samples, generator):
    inputs, scores = mlp_batch(samples, generator)
    return inputs, scores.softmax(1)


def torch_losses():
    weight = torch.tensor([0.1, 5.0, 1.0, 2.0, 0.5])
    for batch, loss_fn in [
        (class_batch, nn.CrossEntropyLoss(weight, ignore_index=-1)),
        (class_batch, partial(F.cross_entropy, ignore_index=-1, label_smoothing=0.2)),
        (class_batch, lambda output, target: F.nll_loss(output.log_softmax(1), target, weight, ignore_index=-1)),
        (probability_batch, nn.CrossEntropyLoss(weight)),
    ]:
        check_parity(Case(Mlp, batch, loss_fn), [{"stage": 2, "config": {"micro_batch_size": 1}}])
    llama = CASES["llama"]
    check_parity(Case(llama.build, llama.batch, lambda output, _: output.loss), [{"config": {"micro_batch_size": 1}}])


def test_torch_losses_are_weighted_by_their_true_denominator():
    run_ranks(2, torch_losses)


def divided_in_place(output, target):
    loss = F.mse_loss(output, target, reduction="sum")
    loss /= len(target)
    return loss


def summed_losses():
    layouts = [{"stage": 2, "config": {"micro_batch_size": 1, "clip_grad_norm": 2.0}}, {}]
    layouts.append({"config": {"pipeline": {"size": 2}, "micro_batch_size": 2}})
    for batch, loss_fn in [
        (class_batch, nn.CrossEntropyLoss(ignore_index=-1, reduction="sum")),
        (probability_batch, nn.BCEWithLogitsLoss(reduction="sum")),
        (mlp_batch, divided_in_place),
        (mlp_batch, lambda output, target: F.mse_loss(output, target, reduction="sum") / target.numel()),
    ]:
        case = Case(Mlp, batch, loss_fn)
        check_parity(case, layouts, rows=(3, 1))
        with engine_for(case) as engine:
            x, y = case.batches([5])[0]
            result = engine.eval_step(*share((x, y), engine))
            assert_close((result.loss, result.count), (loss_fn(case.model()(x), y).item(), 5.0))
    mixed = Case(Mlp, mlp_batch, nn.MSELoss(reduction=("sum", "mean")[dist.get_rank()]))
    with engine_for(mixed) as engine, pytest.raises(phalanx.UsageError, match="a sum for some micro-batches"):
        engine.train_step(*mixed.batches([2])[0])


def test_a_loss_with_reduction_sum_is_the_sum_over_the_whole_batch():
    run_ranks(2, summed_losses)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda output, target: F.mse_loss(output, target, reduction="sum"),
        lambda output, target: F.mse_loss(output, target, reduction="sum").div_(len(target)),
        lambda output, target: F.mse_loss(output, target, reduction="sum") / len(target),
        divided_in_place,
    ],
)
def test_a_compiled_loss_tells_a_sum_from_a_mean(loss_fn):
    case = Case(Mlp, mlp_batch, torch.compile(loss_fn, backend="eager", fullgraph=True))
    check_parity(case, [{"config": {"micro_batch_size": 2}}], rows=(4,))


def sums_and_metrics():
    def loss_fn(output, target):
        errors = (output - target)[target > 0]
        return phalanx.Loss(errors.square().sum(), len(errors), {"near": ((errors.abs() < 1).sum(), len(errors))})

    mean = Case(Mlp, mlp_batch, lambda output, target: (output - target)[target > 0].square().mean())
    batches = mean.batches([9, 1, 5])
    expected, (x, y) = train_plain(mean, batches), batches[1]
    for function in (loss_fn, lambda *pair: (loss_fn(*pair).sum, torch.tensor(loss_fn(*pair).count))):
        with engine_for(Case(Mlp, mlp_batch, function), stage=3, config={"micro_batch_size": 2}) as engine:
            near = {"near": ((mean.model()(x) - y)[y > 0].abs() < 1).double().mean().item()}
            assert engine.eval_step(*share((x, y), engine)).metrics == (near if function is loss_fn else {})
            results = [engine.train_step(*share(batch, engine)) for batch in batches]
            assert_same_history(history_of(engine, results), expected)


def test_sums_counts_and_metrics_reach_ranks_without_samples():
    run_ranks(2, sums_and_metrics)


def ready_made():
    case = CASES["llama"]
    pieces = [({"input_ids": (t := torch.arange(n)[None] % 7), "labels": t}, None) for n in (8, 13, 5, 21)]
    model, expected = case.model(), History()
    loss = sum(case.loss(model, *piece) * (piece[0]["labels"].numel() - 1) for piece in pieces) / 43
    loss.backward()
    plain_update(model, sgd(model.parameters()), expected, loss)
    for stage in STAGES:
        with engine_for(case, stage=stage) as engine:
            assert engine.train_step(micro_batches=[]).skipped
            result = engine.train_step(micro_batches=[[], pieces[:1], pieces[1:]][engine.rank])
            assert_same_history(history_of(engine, [result]), expected, f"stage {stage}")


def test_ranks_pass_ready_made_micro_batches_of_any_shape_or_none():
    run_ranks(3, ready_made)


def shared_positions(config):
    def batch(samples, generator):
        positions = (torch.arange(11) % 4)[None]  # packed, so that they matter
        return {"position_ids": positions, **CASES["llama"].batch(samples, generator)[0], "use_cache": False}, None

    case = Case(CASES["llama"].build, batch)
    batches = case.batches([5, 1, 4])
    with engine_for(case, config=config) as engine:
        assert_same_history(history_of(engine, [engine.train_step(*b) for b in batches]), train_plain(case, batches))


def test_position_ids_that_all_samples_share_reach_every_micro_batch():
    run_ranks(1, shared_positions, {"micro_batch_size": 2})
    run_ranks(2, shared_positions, {"pipeline": {"size": 2}})


def test_a_key_that_cannot_be_split_into_micro_batches_is_named():
    inputs = {"attention_mask": torch.ones(1, 11), **CASES["llama"].batches([4])[0][0]}
    message = r"first dimensions \[1, 4\] \(attention_mask has 1\); .* \.expand\("
    engine = engine_for(CASES["llama"], config={"micro_batch_size": 2})
    with engine, pytest.raises(phalanx.UsageError, match=message):
        engine.train_step(inputs)


def one_bad_sample():
    case = CASES["mlp"]
    batches = case.batches([4, 4])
    for stage in STAGES:
        with engine_for(case, adamw, stage=stage) as engine:
            x, y = share(batches[0], engine)
            first = engine.train_step(x, y)
            assert engine.train_step(x, y * torch.inf if engine.rank == 1 else y).skipped
            results = [first, engine.train_step(*share(batches[1], engine))]
            assert_same_history(history_of(engine, results), train_plain(case, batches, adamw), f"stage {stage}")


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_update_on_all():
    run_ranks(2, one_bad_sample)


def test_a_micro_batch_whose_class_weights_are_all_zero_adds_nothing():
    loss_fn = nn.CrossEntropyLoss(weight=torch.tensor([0.0, 1, 2, 3, 4]))
    case, batch = Case(Mlp, None, loss_fn), (torch.randn(4, 7), torch.tensor([0, 0, 1, 3]))
    with engine_for(case, config={"micro_batch_size": 2}) as engine:
        assert_same_history(history_of(engine, [engine.train_step(*batch)]), train_plain(case, [batch]))
