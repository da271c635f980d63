"""What scripts do to a model, an optimizer or a loader behind the engine's back works, or is refused."""

import copy
import gc
import weakref
from collections import namedtuple
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import phalanx
from phalanx import UsageError
from support.models import CASES, Case, convnet, image_batch
from support.parity import STAGES, adamw, assert_close, assert_same_history, engine_for, history_of, share, train_plain
from support.ranks import run_ranks

MLP = CASES["mlp"]
BATCHES = MLP.batches([4, 4, 4])


def swap_weights(precision):
    shadow = MLP.model(seed=5)
    for stage in STAGES[:3]:
        histories = []
        for swaps in (False, True):
            with engine_for(MLP, stage=stage, config={"precision": precision}) as engine:
                results, pairs = [], list(zip(engine.model.parameters(), shadow.parameters(), strict=True))
                for batch in BATCHES:
                    results.append(engine.train_step(*share(batch, engine)))
                    backups = [parameter.data for parameter, _ in pairs if swaps]
                    for parameter, average in pairs if swaps else ():
                        parameter.data = average.detach().to(parameter.dtype)
                    if swaps and precision == "fp32":
                        assert_close(engine.eval_step(*share(batch, engine)).loss, MLP.loss(shadow, *batch).item())
                        assert_close(engine.full_state_dict(), shadow.state_dict())
                    for (parameter, _), backup in zip(pairs, backups, strict=False):
                        parameter.data = backup
                histories.append(history_of(engine, results))
        assert_same_history(*histories)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_swapping_in_averaged_weights_and_back_loses_nothing(precision):
    run_ranks(2, swap_weights, precision)


def move_storage():
    for stage in STAGES[:3]:
        with engine_for(MLP, stage=stage) as engine:
            results = []
            for batch in BATCHES:
                with torch.no_grad():
                    (weight := engine.model.layers[0].weight).set_(weight.clone())
                results.append(engine.train_step(*share(batch, engine)))
            assert_same_history(history_of(engine, results), train_plain(MLP, BATCHES))


def test_a_parameter_that_is_pointed_at_other_memory_goes_on_learning():
    run_ranks(2, move_storage)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_move_that_changes_nothing_is_harmless_and_a_replaced_parameter_is_refused(stage):
    with engine_for(MLP, stage=stage) as engine:
        engine.model.to(engine.device).float()
        assert_same_history(history_of(engine, [engine.train_step(*BATCHES[0])]), train_plain(MLP, BATCHES[:1]))
        with pytest.raises(UsageError, match="post-accumulate"):
            engine.model.gain.register_post_accumulate_grad_hook(print)
        engine.model.layers[5] = nn.Linear(2, 5)
        for call in (partial(engine.train_step, *BATCHES[0]), engine.full_state_dict):
            with pytest.raises(UsageError, match=r"layers\.5\.weight was added or replaced"):
                call()


def test_a_compiled_model_is_refused():
    with pytest.raises(UsageError, match="is compiled"):
        phalanx.Engine(torch.compile(MLP.model()))


def test_an_optimizers_post_hook_sees_and_may_edit_the_new_weights():
    def clamping(parameters):
        def clamp(optimizer, *_):
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.data.clamp_(-0.1, 0.1)

        optimizer = adamw(parameters)
        optimizer.register_step_post_hook(clamp)
        return optimizer

    with engine_for(MLP, clamping, stage=1) as engine:
        results = [engine.train_step(*batch) for batch in BATCHES]
        assert_same_history(history_of(engine, results), train_plain(MLP, BATCHES, clamping))


class Merging(nn.Linear):
    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


def test_evaluation_restores_the_mode_by_calling_train():
    with engine_for(Case(lambda: nn.Sequential(Merging(7, 5), nn.Dropout()), None, F.mse_loss)) as engine:
        engine.model[1].eval()
        engine.eval_step(*BATCHES[0])
        assert (engine.model[0].merged, engine.model[1].training) == (False, False)


def drift_apart():
    rank, optimizers = dist.get_rank(), []
    keep = lambda parameters: optimizers.append(adamw(parameters)) or optimizers[0]  # noqa: E731
    with engine_for(MLP, keep) as engine:
        optimizers[0].param_groups[0]["lr"] = 0.5 + rank
        with pytest.raises(
            UsageError, match=r"rate of 0\.5 .* on rank 0, but a first learning rate of 1\.5 .* on rank 1"
        ):
            engine.train_step(*BATCHES[0])


def test_ranks_whose_learning_rates_drift_apart_are_told():
    run_ranks(2, drift_apart)


class Opaque:
    def __init__(self, rows):
        self.x = torch.stack([x for x, _ in rows])


Pair = namedtuple("Pair", "x y")


def misuse_loaders():
    rank, rows = dist.get_rank(), list(zip(*MLP.batches([9])[0], strict=True))
    with engine_for(MLP, stage=3) as engine:
        with pytest.raises(UsageError, match=r"shuffled by seed 0, and rank 1 has 9 rows .* seed 1"):
            engine.loader(rows, 4, shuffle=True, seed=rank)
        with torch.no_grad():
            total = sum(engine(x).sum() for x, _ in engine.loader(rows, 4) if len(x))
        dist.all_reduce(total)  # rank 1 had no row in the last batch, and has served rank 0 by now
        assert_close(total, MLP.model()(MLP.batches([9])[0][0]).sum().detach())
        own = list(engine.batches([Pair(*BATCHES[0])] * (2 - rank)))
        assert [len(batch.x) for batch in own] == [4, 0 if rank else 4]
        opaque = engine.loader(rows, 1, collate_fn=Opaque)
        if rank == 1:
            with pytest.raises(UsageError, match="Opaque cannot be emptied"):
                next(iter(opaque))
        loader = engine.loader(rows, 4, shuffle=True)
        if rank == 0:
            next(iter(loader))
        with pytest.raises(UsageError, match="rank 0 has begun 2 passes"):
            engine.train_step(*next(iter(loader)))


def test_loaders_that_would_repeat_or_drop_rows_are_refused():
    run_ranks(2, misuse_loaders)


def copy_a_patched_model():
    case = Case(partial(convnet, nn.BatchNorm2d), image_batch, F.cross_entropy)
    config = {"sync_batch_norm": True, "activation_checkpointing": True}
    with engine_for(case, config=config) as engine:
        duplicate, x = copy.deepcopy(engine.model), case.batches([3])[0][0]
    assert_close(duplicate(x), case.model()(x))


def test_a_copy_of_the_model_is_a_plain_model():
    run_ranks(2, copy_a_patched_model)


@pytest.mark.parametrize("stage", [1, 3])
def test_closing_frees_the_buckets_without_the_collector(stage):
    gc.disable()
    try:
        with engine_for(MLP, stage=stage) as engine:
            engine.train_step(*BATCHES[0])
            bucket = weakref.ref(engine._open_parts().zero._buckets[0])
        assert bucket() is None
        with pytest.raises(RuntimeError, match="shapes") as caught, engine_for(MLP, stage=stage) as engine:
            bucket = weakref.ref(engine._open_parts().zero._buckets[0])
            engine(torch.ones(2, 1000))
        assert caught.tb and bucket() is None
    finally:
        gc.enable()
