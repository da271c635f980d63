"""A plain PyTorch model under ZeRO-3. Run it with `phalanx run --nproc 2 examples/regression.py`, or with `python`."""

import torch
from torch import nn

import phalanx

torch.manual_seed(0)
x = torch.randn(1000, 16)
dataset = torch.utils.data.TensorDataset(x, x[:, :1].sin())

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
with phalanx.Engine(model, optimizer, {"zero": {"stage": 3}}, loss_fn=nn.MSELoss()) as engine:
    loader = engine.loader(dataset, batch_size=64, shuffle=True)
    for epoch in range(5):
        for inputs, target in loader:
            result = engine.train_step(inputs, target)
        if engine.is_main:
            print(f"epoch {epoch}: loss {result.loss:.4f}")
