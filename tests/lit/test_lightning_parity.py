"""The strategy against stock Lightning in one process, on the same global batches."""

from contextlib import nullcontext
from functools import partial

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping
from lit import modules
from lit.modules import Classifier, History, LanguageModel, loader_for, run, samples, texts, trainer_for, weights_of
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import phalanx
from support.parity import STAGES, assert_close
from support.ranks import run_ranks

AT_STAGES = [{"zero": {"stage": stage}} for stage in STAGES]
STAGE_3 = AT_STAGES[3]
ACCUMULATING = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}


def _each(function, configs, *args, **options):
    return [function(config, *args, **options) for config in configs]


def check(ranks, function, configs, *args, **options):
    (expected,) = run_ranks(1, function, None, *args, **options)
    for results in run_ranks(ranks, _each, function, configs, *args, **options):
        for config, result in zip(configs, results, strict=True):
            assert_close(result, expected, str(config))


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.full), 2, pytest.param(3, marks=pytest.mark.slow)])
def test_weights_losses_rates_and_logs_equal_one_process(ranks, tmp_path):
    offloaded = {"stage": 3, "offload_optimizer": "disk", "offload_params": "cpu", "offload_dir": str(tmp_path)}
    check(ranks, run, [*AT_STAGES, {"zero": offloaded}], tmp_path, **ACCUMULATING)


@pytest.mark.slow
def test_batch_norm_and_adam_without_accumulation(tmp_path):
    check(3, run, [AT_STAGES[1], STAGE_3], tmp_path, make=partial(Classifier, norm=True, adam=True), count=20)


@pytest.mark.parametrize(
    ("ranks", "config"),
    [
        (2, STAGE_3),
        pytest.param(4, {"zero": {"stage": 1}, "tensor": {"size": 2}}, marks=pytest.mark.slow),
        pytest.param(3, {**STAGE_3, "activation_checkpointing": True}, marks=pytest.mark.full),
    ],
)
def test_a_language_model_weights_its_tokens_as_one_process(ranks, config, tmp_path):
    check(ranks, run, [config], tmp_path, make=LanguageModel, data=texts, **ACCUMULATING)


class Losses(Classifier):
    """Losses whose parts do not simply average."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def loss(self, logits, y):
        summed = functional.cross_entropy(logits, y, reduction="sum")
        if self.kind == "halved sum":
            return summed / 2
        if self.kind == "sum over length":
            return summed / len(y)
        penalty = sum(parameter.square().sum() for parameter in self.parameters())
        return super().loss(logits, y) + 0.3 * logits.square().mean() + 0.01 * penalty


class MomentumTarget(Classifier):
    """Its step moves a frozen parameter, which a probe must not move again, and logs functions of its loss."""

    def __init__(self):
        super().__init__()
        self.target = torch.nn.Parameter(torch.zeros(3), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.target.data = self.target.data * 0.8 + 0.2
        loss = (self(batch[0]) - self.target).square().mean()
        self.log_dict({"loss": loss, "perplexity": loss.exp(), "psnr": -10 * loss.log10()}, on_epoch=True)
        if (is_rare := batch[2] % 5 == 0).any():  # so only some ranks log it
            self.log("rare", batch[0][is_rare].mean(), on_step=False, on_epoch=True)
        return loss


def _train_losses(config, folder):
    kinds = ("halved sum", "sum over length", "several terms")
    return [run(config, folder, partial(Losses, kind), max_epochs=1, **ACCUMULATING) for kind in kinds]


def test_sums_and_several_terms_equal_one_process(tmp_path):
    check(3, _train_losses, [STAGE_3], tmp_path)


def test_a_step_writes_its_parameters_once_and_logs_a_perplexity(tmp_path):
    check(2, run, [AT_STAGES[2]], tmp_path, make=MomentumTarget, max_epochs=1)


class Branching(Classifier):
    def forward(self, x):
        """Only some samples, and so some ranks, use the last layers."""
        hidden = self.net[:3](x)
        rows = [self.net[3:](row) if first > 0.5 else row[:3] for row, first in zip(hidden, x[:, 0], strict=True)]
        return torch.stack(rows)


@pytest.mark.slow
def test_ranks_may_take_different_paths(tmp_path):
    check(3, run, [STAGE_3], tmp_path, make=Branching, **ACCUMULATING)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.written = {}

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        self.written |= dict(zip(batch_indices, prediction, strict=True))


class Entries(torchmetrics.Metric):
    """It keeps an entry for each sample, as the metrics of object detection do."""

    def __init__(self):
        super().__init__()
        self.add_state("entries", [], dist_reduce_fx=None)

    def update(self, values):
        self.entries += list(values)

    def compute(self):
        return torch.stack(self.entries).square().sum()


class WithEntries(Classifier):
    def __init__(self):
        super().__init__()
        self.entries = Entries()

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        self.entries.update(batch[0])
        self.log("entries", self.entries)


def _evaluate(config, folder):
    module, writer = WithEntries(), Writer()
    trainer = trainer_for(config, folder, callbacks=[writer])
    loader = loader_for(trainer, samples(13))
    results = [trainer.validate(module, loader, verbose=False), trainer.test(module, loader, verbose=False)]
    predictions = torch.cat(trainer.predict(module, loader))
    assert all(torch.equal(predictions[index], row) for index, row in writer.written.items())
    written = trainer.strategy.reduce(torch.tensor(len(writer.written)), reduce_op="sum")
    return results, predictions, written


def test_validate_test_and_predict_count_each_sample_once(tmp_path):
    check(3, _evaluate, [STAGE_3], tmp_path)


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def _train_on(config, folder, kind):
    module, trainer, data = Classifier(), trainer_for(config, folder, max_epochs=2), samples(19)
    rank, ranks = getattr(trainer.strategy, "data_rank", 0), getattr(trainer.strategy, "data_size", 1)
    size, own = modules.GLOBAL_BATCH // ranks, Subset(data, range(rank, len(data), ranks))
    if kind == "a distributed sampler":
        loader = DataLoader(data, size, sampler=DistributedSampler(data, ranks, rank, seed=3))
    elif kind == "a batch sampler":
        loader = DataLoader(data, batch_sampler=[list(run) for run in torch.arange(19).split(size)])
    elif kind == "any iterable":
        loader = Stream(DataLoader(data, size))
    else:
        loader = DataLoader(Stream(own if kind == "a divided stream" else data), size)
    trainer.fit(module, loader)
    return weights_of(module)


def _train_on_each(config, folder):
    kinds = ("a distributed sampler", "a batch sampler", "any iterable", "a divided stream", "a whole stream")
    return {kind: _train_on(config, folder, kind) for kind in kinds}


def test_any_loader_trains_each_sample_once(tmp_path):
    check(2, _train_on_each, [STAGE_3], tmp_path)


class Peek(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.is_global_zero:
            assert len(next(iter(trainer.val_dataloaders))) == 3  # a plain batch, with no collective


class OwnClipping(Classifier):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, gradient_clip_val=0.1 if self.global_step % 2 else None)


def _stop_early(config, folder):
    history, stop = History(), EarlyStopping("val_loss", min_delta=10, patience=2)
    run(config, folder, OwnClipping, shuffle=False, max_epochs=9, callbacks=[history, stop, Peek()])
    assert len(history.epochs) == 3
    return history.epochs


@pytest.mark.slow
def test_early_stopping_and_a_modules_own_clipping(tmp_path):
    check(2, _stop_early, [AT_STAGES[2]], tmp_path)


class Contrastive(Classifier):
    def training_step(self, batch, batch_idx):
        features = self.all_gather(self(batch[0]), sync_grads=True).view(-1, 3)
        loss = functional.cross_entropy(features @ features.T, torch.arange(len(features), device=self.device))
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss


@pytest.mark.slow
def test_a_loss_on_gathered_features_equals_one_process(tmp_path):
    check(2, run, [STAGE_3], tmp_path, make=Contrastive, count=18)


def _train_in_bf16(config, folder):
    return run(config, folder, LanguageModel, texts, precision="bf16-mixed")["losses"], run(
        config, folder, precision="bf16-mixed", limit_val_batches=0, num_sanity_val_steps=0
    )["losses"]


@pytest.mark.slow
def test_bf16_stays_near_autocast(tmp_path):
    (expected,) = run_ranks(1, _train_in_bf16, None, tmp_path)
    for result in run_ranks(2, _train_in_bf16, STAGE_3, tmp_path):
        torch.testing.assert_close(result, expected, rtol=0.03, atol=0.01)
        assert result != expected


class Coupled(Classifier):
    def __init__(self, as_pair=False):
        super().__init__()
        self.as_pair = as_pair

    def training_step(self, batch, batch_idx):
        loss = self(batch[0]).square().mean().sqrt()
        self.log("loss", loss.tanh(), on_step=True, on_epoch=True)
        return phalanx.Loss(loss * len(batch[0]), len(batch[0])) if self.as_pair else loss


class Neighbours(Classifier):
    def loss(self, logits, y):
        return (logits - logits.roll(1, 0)).square().mean()


class Manual(Classifier):
    automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def _refusals(folder):
    with pytest.raises(phalanx.ConfigError, match=r"pipeline\.size: Lightning runs"):
        trainer_for({"pipeline": {"size": 2}}, folder)
    with pytest.raises(phalanx.ConfigError, match=r"precision='bf16-mixed'.* conflicts with precision: fp16"):
        trainer_for({"precision": "fp16"}, folder, precision="bf16-mixed")
    with pytest.raises(phalanx.ConfigError, match="DoublePrecision is not supported"):
        trainer_for({}, folder, precision=64)
    with pytest.raises(phalanx.ConfigError, match=r"gradient_clip_val=2\) conflicts with clip_grad_norm"):
        run({"clip_grad_norm": 1}, folder, gradient_clip_val=2)
    with pytest.raises(phalanx.ConfigError, match="clips by norm"):
        run({}, folder, gradient_clip_val=2, gradient_clip_algorithm="value")
    with pytest.raises(phalanx.ConfigError, match=r"WeightAveraging writes .* zero.stage 2"):
        run(STAGE_3, folder, callbacks=[lightning.pytorch.callbacks.WeightAveraging()])
    with pytest.raises(phalanx.UsageError, match="automatic_optimization=False"):
        run({}, folder, Manual)
    with pytest.raises(phalanx.UsageError, match=r"applies sqrt.*return phalanx\.Loss"):
        run({}, folder, Coupled)
    with pytest.raises(phalanx.UsageError, match="is not the sum or the mean"):
        run({}, folder, Neighbours)
    with (
        pytest.warns(UserWarning, match="'loss' is a mean over the ranks")
        if not torch.distributed.get_rank()
        else nullcontext()
    ):
        assert run({}, folder, partial(Coupled, as_pair=True), max_epochs=1)["losses"]
    del lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop._broadcast_sigterm_tensor
    with pytest.raises(phalanx.UsageError, match=r"lightning 2\S+ has changed Trainer.fit_loop.epoch_loop._broadcast"):
        run({}, folder)


def test_what_cannot_be_right_is_refused_by_name(tmp_path):
    run_ranks(2, _refusals, tmp_path)
