"""LightningModules as people write them, and a `run` that gives the same results with and without the strategy."""

import logging
import warnings
from unittest import mock

import lightning
import torch
import torchmetrics
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from phalanx.integrations.lightning import PhalanxStrategy
from phalanx.parallel.zero import units
from support.models import llama

GLOBAL_BATCH = 6
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}


def samples(count, seed=0):
    """Features, a class that is sometimes ignored, and the sample's own index."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(count, 5, generator=generator), torch.randint(3, (count,), generator=generator)
    return TensorDataset(x, y.masked_fill(torch.arange(count) % 4 == 1, -100), torch.arange(count))


class Classifier(lightning.LightningModule):
    def __init__(self, width=8, norm=False, adam=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(1)
        self.build()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100)
        self.rows, self.auroc = (
            torchmetrics.SumMetric(),
            torchmetrics.AUROC("multiclass", num_classes=3, ignore_index=-100),
        )
        self.seen, self.errors = [], []

    def build(self):
        width = self.hparams.width
        norm = nn.BatchNorm1d(width) if self.hparams.norm else nn.LayerNorm(width)
        self.net = nn.Sequential(nn.Linear(5, width), norm, nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3))

    def forward(self, x):
        return self.net(x)

    def loss(self, logits, y):
        return functional.cross_entropy(logits, y.clamp(min=0), torch.tensor([0.1, 1, 5], device=self.device))

    def training_step(self, batch, batch_idx):
        x, y, index = batch
        self.seen.append(index.tolist())
        loss = self.loss(self(x), y)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("labelled", (y != -100).sum().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": loss, "index": index}

    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        logits = self(x)
        self.accuracy(logits, y)
        self.auroc.update(logits.softmax(1), y)
        self.rows.update(torch.ones_like(y))
        self.errors.append(logits.square().mean(1))
        self.log("val_loss", functional.cross_entropy(logits, y), sync_dist=True)
        self.log("mean", logits.mean().item())
        self.log("largest", logits.max(), reduce_fx="max")
        self.log_dict({"accuracy": self.accuracy, "rows": self.rows, "auroc": self.auroc})

    def on_validation_epoch_end(self):
        errors, self.errors = torch.cat(self.errors), []
        self.log("own_errors", errors.mean())
        self.log("median_error", self.all_gather(errors).flatten().median())

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        if self.hparams.adam:
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        else:
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        self.planned_steps = self.trainer.estimated_stepping_batches  # which makes Lightning open the loader early
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        each = [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
        ]
        # Lightning saves before it steps this one, so the runs that resume, which use Adam, go without it.
        return [optimizer], each if self.hparams.adam else [*each, {"scheduler": plateau, "monitor": "loss_epoch"}]


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.model = llama(hidden_size=16, intermediate_size=24, num_attention_heads=4, num_key_value_heads=2).train()
        self.seen = []

    def training_step(self, batch):
        loss = self.model(**batch).loss + 1e-2 * self.model.model.norm.weight.square().sum()
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def texts(count, seed=0):
    """Sequences with 1 to 7 labelled tokens."""
    tokens = torch.randint(3, 20, (count, 8), generator=torch.Generator().manual_seed(seed))
    labels = tokens.masked_fill(torch.arange(8) < (torch.arange(count)[:, None] * 3) % 7 + 1, -100)
    return [{"input_ids": ids, "labels": own} for ids, own in zip(tokens, labels, strict=True)]


class History(lightning.Callback):
    def __init__(self):
        self.losses, self.epochs, self.rates = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(float(outputs["loss"]))
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def trainer_for(config, folder, device="cpu", **options):
    """Returns a Trainer on the strategy, or Lightning's own for one process if `config` is None."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    units.UNIT_ELEMENTS = 1  # smaller than a layer, or a wrong order of collectives would stay hidden
    options = {**QUIET, "enable_checkpointing": False, "accelerator": device, "default_root_dir": folder, **options}
    if config is None:
        with mock.patch.dict("os.environ", LOCAL_RANK="0"):
            return lightning.Trainer(devices=1, plugins=[LightningEnvironment()], **options)
    return lightning.Trainer(strategy=PhalanxStrategy({"timeout": 60, **config}), devices=1, **options)


def loader_for(trainer, data, **options):
    return DataLoader(data, GLOBAL_BATCH // getattr(trainer.strategy, "data_size", 1), **options)


def weights_of(module):
    return {name: value.cpu().clone() for name, value in module.state_dict().items()}


def run(config, folder, make=Classifier, data=samples, count=19, shuffle=True, device="cpu", **options):
    """Trains two epochs whose last batch has one sample, validates on 13 samples, and returns all that was seen."""
    module, history = make(), History()
    options = {"max_epochs": 2, "callbacks": [history], **options}
    trainer = trainer_for(config, folder, device, **options)
    torch.manual_seed(7)
    trainer.fit(module, loader_for(trainer, data(count), shuffle=shuffle), loader_for(trainer, data(13, 1)))
    return {"losses": history.losses, "rates": history.rates, "epochs": history.epochs, "weights": weights_of(module)}
