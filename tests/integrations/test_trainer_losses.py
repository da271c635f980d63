"""A script's own loss under a trainer gives one process's result, or is refused."""

from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional
from trainer_cases import (
    assert_same_outcome,
    classifier,
    in_one_process,
    language_model,
    outcome,
    save_models,
    shares_of,
    start,
)

import phalanx
from phalanx.parallel import lazy_head
from support.ranks import run_ranks

ZERO_3 = {"zero": {"stage": 3}}


def each_sample(z, y):
    return functional.cross_entropy(z, y, reduction="none")


SEPARABLE = {
    "sum over a constant": lambda z, y: functional.cross_entropy(z, y, reduction="sum") / 12,
    "sum over the length": lambda z, y: each_sample(z, y).sum() / len(y),
    "sum times a reciprocal": lambda z, y: each_sample(z, y).sum() * (1 / z.shape[0]),
    "mean over samples first": lambda z, y: z.square().mean(0).sum(),
    "loop": lambda z, y: torch.stack([(row - label).square().sum().sqrt() for row, label in zip(z, y)]).mean(),  # noqa: B905
}
COUPLED = {
    "root of a mean": lambda z, y: functional.mse_loss(z[:, 0], y.float()).sqrt(),
    "hardest sample": lambda z, y: each_sample(z, y).sort().values[-1:].mean(),
    "entropy of the mean": lambda z, y: torch.special.entr(z.softmax(1).mean(0)).sum(),
    "centred": lambda z, y: (z[:, 0] - z[:, 0].mean() - y).square().mean(),
    "neighbours": lambda z, y: (z - z.roll(1, 0) + 1).square().mean() + each_sample(z, y).mean(),
    "softmax over samples": lambda z, y: (z.softmax(0)[:, 0] * each_sample(z, y)).sum(),
}


def in_compute_loss(loss_of):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = loss_of(outputs.logits, labels)
            return (loss, outputs) if return_outputs else loss

    return Own


def in_the_steps(loss_of):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model.train()
            loss = loss_of(model(inputs["input_ids"], inputs["attention_mask"]).logits, inputs["labels"])
            self.accelerator.backward(loss / 2)
            return loss.detach() / 2

        @torch.no_grad()
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
            return loss_of(logits, inputs["labels"]), logits, inputs["labels"]

    return Own


def with_side_effects(loss_of):
    """It logs, counts, gathers, and keeps a moving average in a frozen parameter."""

    class Own(in_compute_loss(loss_of)):
        def __init__(self, model, **parts):
            model.average = torch.nn.Parameter(torch.zeros(3), requires_grad=False)
            super().__init__(model=model, **parts)
            self.calls, self.seen = torch.zeros(()), []

        def compute_loss(self, model, inputs, **options):
            self.calls += 1
            self.seen += self.accelerator.gather(inputs["labels"]).tolist()
            model.average.data.mul_(0.9).add_(0.1)
            self.log({"calls": float(self.calls), "seen": sum(self.seen)})
            return super().compute_loss(model, inputs, **options)

    return Own


def train(models, output, config, kind, loss_of, batch):
    each = batch // (1 if config is None else shares_of(config))
    sizes = {"per_device_train_batch_size": each, "per_device_eval_batch_size": each, "dataloader_drop_last": True}
    trainer = classifier(start(models, output, config, max_steps=2, **sizes), kind(loss_of))
    trainer.train()
    return outcome(trainer)


def train_separable(models, output, config):
    constant = SEPARABLE["sum over a constant"]
    runs = {(name, batch): (in_compute_loss, loss, batch) for name, loss in SEPARABLE.items() for batch in (2, 6)}
    runs |= {kind.__name__: (kind, constant, 6) for kind in (in_the_steps, with_side_effects)}
    if config:
        runs["with_side_effects"] += ({"zero": {"stage": 2}},)
    return {name: train(models, output, (*run, config)[3], *run[:3]) for name, run in runs.items()}


def find_accepted(models, output):
    runs = [(name, in_compute_loss, batch) for name in COUPLED for batch in (2, 6)]
    accepted = []
    for name, kind, batch in [*runs, ("hardest sample", in_the_steps, 6)]:
        try:
            train(models, output, ZERO_3, kind, COUPLED[name], batch)
            accepted.append((name, batch))
        except phalanx.UsageError as error:
            assert "sync_batch_norm: false" in str(error)
    return accepted


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


def test_sums_and_means_equal_one_process(models, tmp_path):
    stock = in_one_process(train_separable, models, tmp_path, None)
    for name, ours in run_ranks(2, train_separable, models, tmp_path, ZERO_3)[0].items():
        assert_same_outcome(ours, stock[name], name)


def test_losses_that_couple_samples_are_refused(models, tmp_path):
    assert run_ranks(2, find_accepted, models, tmp_path)[0] == []


def train_language_model(models, output, config):
    with (
        mock.patch.object(lazy_head, "LEAST_LOGITS", 0),
        mock.patch.object(lazy_head, "head_inputs", wraps=lazy_head.head_inputs) as chunked,
    ):
        trainer = language_model(start(models, output, config, max_steps=2))
        trainer.train()
    assert chunked.called == (config is not None)
    return outcome(trainer)


def test_a_language_model_gets_the_chunked_head(models, tmp_path):
    stock = in_one_process(train_language_model, models, tmp_path, None)
    assert_same_outcome(run_ranks(2, train_language_model, models, tmp_path, ZERO_3)[0], stock)
