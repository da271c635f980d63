"""Three pipeline stages, with a skip connection past the middle one, and weights that two stages share.

Run it alone, or with `phalanx run --nproc 10 examples/three_stages.py`, where seven ranks stay idle.
"""

import argparse
import math
import os

import torch
from torch import Tensor, nn

import phalanx

BATCH_SIZE, WIDTH = 503, 50


class ThreeStages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mixing = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.closing = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        early = x @ self.mixing
        x = early.relu()
        phalanx.pipe_split()
        x = self.layer(x @ self.mixing)
        phalanx.pipe_split()
        return self.layer((x.relu() + early) @ self.closing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared-params", choices=["replicate", "transmit"], default="transmit")
    parser.add_argument("--micro-batches", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    model, x = ThreeStages(), torch.randn(BATCH_SIZE, WIDTH)
    target = x.roll(1, dims=1)
    stages = 3 if int(os.environ.get("WORLD_SIZE", "1")) >= 3 else 1
    config = {
        "pipeline": {"size": stages, "shared_params": options.shared_params},
        "data_size": 1,
        "micro_batch_size": math.ceil(BATCH_SIZE / options.micro_batches),
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    with phalanx.Engine(model, optimizer, config, loss_fn=nn.functional.mse_loss) as engine:
        losses = [engine.train_step(x, target).loss for _ in range(20)]
        if engine.is_main:
            print(engine)
            print("losses:", *(f"{loss:.4f}" for loss in losses[::4]))


if __name__ == "__main__":
    main()
