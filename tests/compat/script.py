"""A DeepSpeed training script. Its `deepspeed` is the real module, or ours."""

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

CONFIG = {
    "train_batch_size": 12,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.5, "weight_decay": 0.1, "eps": 1e-4}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 4, "total_num_steps": 9},
    },
}


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))


def dataset():
    return TensorDataset(*(3 * torch.randn(48, 8, generator=torch.Generator().manual_seed(1))).split(6, dim=1))


def start(deepspeed, config):
    net = model()
    engine, _, loader, _ = deepspeed.initialize(
        model=net, model_parameters=net.parameters(), training_data=dataset(), config=config
    )
    return engine, loader


def epoch(engine, loader):
    """Trains one epoch, and returns each micro-batch's loss and learning rate."""
    history = []
    for x, y in loader:
        loss = mse_loss(engine(x).float(), y)
        history.append((loss.item(), engine.get_lr()[0]))
        engine.backward(loss)
        engine.step()
    return history


def train(deepspeed, config):
    engine, loader = start(deepspeed, config)
    return epoch(engine, loader) + epoch(engine, loader)
