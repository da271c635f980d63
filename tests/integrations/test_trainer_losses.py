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
from phalanx.integrations import scalars
from phalanx.model.losses import LossTrace, guess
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
    "weighted stack": lambda z, y: (
        torch.tensor([1, 3]) * torch.stack([z.square().sum(), each_sample(z, y).mean()])
    ).sum(),
    "loop": lambda z, y: torch.stack([(row - label).square().sum().sqrt() for row, label in zip(z, y)]).mean(),  # noqa: B905
}


def each_task(z, y):
    """A rank with one sample computes only one of the means."""
    loss = 0
    if (first := y == 0).any():
        loss = loss + functional.cross_entropy(z[first], y[first])
    if (~first).any():
        loss = loss + z[~first].square().mean()
    return loss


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


def with_state(loss_of):
    """It logs what it computes, and divides by a moving average of what `loss_of(trainer, loss)` gives."""

    class Own(transformers.Trainer):
        average = 1.0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            z, y, average = outputs.logits, inputs["labels"], self.average
            self.average = 0.9 * average + 0.1 * loss_of(self, outputs.loss.detach()).item()
            weighted = functional.cross_entropy(z, y, weight=torch.tensor([1.0, 2.0, 5.0]))
            self.log({"gathered": self.accelerator.gather(z.square().sum() / 7).mean().item()})
            self.log({"weighted": weighted.item(), "sum": z.sum().item(), "rounded": round(z.mean().item(), 7)})
            loss = outputs.loss / average
            return (loss, outputs) if return_outputs else loss

    return Own


def on_pairs(loss_of):
    """As in TRL's preference trainers, a batch has the first rows of all samples, and then their second rows."""

    class Own(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            collate = self.data_collator
            self.data_collator = lambda samples: {
                key: torch.cat([value, value // 2 if key == "input_ids" else value]) if value.dim() == 2 else value
                for key, value in collate(samples).items()
            }

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            first, second = model(inputs["input_ids"], inputs["attention_mask"]).logits.chunk(2)
            loss = loss_of(first - second, inputs["labels"])
            return (loss, {"logits": first}) if return_outputs else loss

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
    runs["pairs"] = on_pairs, functional.cross_entropy, 4
    runs["tasks"] = in_compute_loss, each_task, 2
    runs["gathered average"] = with_state, lambda trainer, loss: trainer.accelerator.gather(loss).mean(), 6
    if config:
        runs["with_side_effects"] += ({"zero": {"stage": 2}},)
    return {name: train(models, output, (*run, config)[3], *run[:3]) for name, run in runs.items()}


def find_accepted(models, output):
    runs = [(name, in_compute_loss, batch) for name in COUPLED for batch in (2, 6)]
    runs += [("hardest sample", in_the_steps, 6), ("average", with_state, 2), ("average", with_state, 6)]
    accepted, losses = [], COUPLED | {"average": lambda _, loss: loss}
    for name, kind, batch in runs:
        try:
            train(models, output, ZERO_3, kind, losses[name], batch)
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


def _loop_over_tasks(z, y):
    return sum(z[y == task].mean() for task in range(2) if (y == task).any())


def _either(z, y):
    return z.mean() if y.any() else z.flatten().mean()


def _replaced(z, y):
    loss = z.mean()
    if y.any():
        loss = z.flatten().mean()
    return loss


def _sum_of_zero(z, y):
    """A rank's sum is 0 and its length is 1, as if it had divided by `max(count, 1)` without any elements."""
    y.sum().item()
    return (z[:, 0] * y).sum() / len(y)


@pytest.mark.parametrize("loss_of", [each_task, _loop_over_tasks, _either, _replaced, _sum_of_zero])
@pytest.mark.parametrize("cut", [1, 2])
def test_means_are_matched_between_ranks(loss_of, cut):
    z, y, parts = torch.arange(9.0).view(3, 3), torch.tensor([0, 1, 1]), []
    for rows in (slice(cut), slice(cut, None)):
        trace, part = LossTrace(len(y[rows])), (z[rows], y[rows])
        trace.mark_as_samples(part)
        with trace:
            loss = trace.run(loss_of, *part)
        parts += scalars.describe([guess(*(run := (loss, trace, len(part[1])))).apply(*run)], z.device)
    assert scalars.combine(parts, [cut, 3 - cut]) == pytest.approx(float(loss_of(z, y)))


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
