"""A script that trains, saves and resumes as a user's would, for the tests of checkpoints."""

import random
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from support.models import Mlp, mlp_batch
from support.parity import adamw, start_engine

DATA = TensorDataset(*mlp_batch(22, torch.Generator().manual_seed(0)))
BATCH = 6  # four steps an epoch, the last with four samples


class Noisy(Mlp):
    """An MLP with dropout, buffers that differ by rank, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(7), nn.Linear(7, 7).requires_grad_(False)

    def forward(self, x):
        return super().forward(F.dropout(self.frozen(self.norm(x)), 0.3, self.training))


def script_noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


def start(build=Mlp, make_optimizer=adamw, *, seed=0, transport="shm", **config):
    """Returns an engine and its loader. A resumed script has another `seed`, so that only the checkpoint matches."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model = build()
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(pow, 0.9))
    options = {"loss_fn": F.mse_loss, "scheduler": scheduler, "transport": transport, "unit": 100}
    engine = start_engine(model, optimizer, config=config, **options)
    return engine, engine.loader(DATA, BATCH, shuffle=True, seed=3)


def train(engine, loader, until, after_step=lambda: None, noise=lambda: 0):
    """Returns the results of the steps up to `until`."""
    results = []
    while engine.steps < until:
        for inputs, target in loader:
            results.append(engine.train_step(inputs + noise(), target))
            after_step()
            if engine.steps == until:
                break
    return results


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
