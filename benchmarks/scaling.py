"""How the engine's own cost grows at ten times the layers, weights, micro-batches and ranks.

Usage: python benchmarks/scaling.py

One ZeRO-3 rank runs on torch's fake process group, so nothing is sent or waited for. The model is a stack of small
blocks, each a unit of its own. A step's own cost is its processor time, less that of a plain forward and backward.
Its function calls are counted too, since they do not drift with the machine's speed.
"""

import cProfile
import gc
import pstats
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import phalanx
from phalanx.parallel.zero import units

ROUNDS = 9


class Size(NamedTuple):
    layers: int = 20
    inner: int = 640  # the weights grow with it
    micro_batches: int = 2
    ranks: int = 64


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def calls(work: Callable[[], object]) -> int:
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def build(size: Size) -> nn.Module:
    blocks = (
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, size.inner), nn.Linear(size.inner, 64))
        for _ in range(size.layers)
    )
    return nn.Sequential(*blocks)


def own_costs(size: Size) -> tuple[float, float, int]:
    """The milliseconds of `Engine()` and of a step, and a step's calls."""
    duplicate, rows = build(size), torch.randn(size.micro_batches, 64)
    config = {"zero": {"stage": 3}, "micro_batch_size": 1, "device": "cpu"}
    engines: list[phalanx.Engine] = []

    def start() -> float:
        while engines:
            engines.pop().close()
        optimizer, loss = torch.optim.AdamW((model := build(size)).parameters()), nn.functional.mse_loss
        return seconds(lambda: engines.append(phalanx.Engine(model, optimizer, config, loss_fn=loss)))

    def plain() -> None:
        for row in rows.split(1):
            nn.functional.mse_loss(duplicate(row), row).backward()
        duplicate.zero_grad()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size.ranks)
    starts = [start() for _ in range(ROUNDS)]
    with engines[0] as engine:
        assert not any(engine.train_step(rows, rows).skipped for _ in range(2))
        steps = [seconds(lambda: engine.train_step(rows, rows)) - seconds(plain) for _ in range(ROUNDS)]
        called = calls(lambda: engine.train_step(rows, rows)) - calls(plain)
    dist.destroy_process_group()
    return 1e3 * statistics.median(starts), 1e3 * statistics.median(steps), called


if __name__ == "__main__":
    torch.set_num_threads(1)
    with mock.patch.object(units, "UNIT_ELEMENTS", 1):
        own_costs(base := Size())  # pays for the imports
        for name, value in base._asdict().items():
            small, large = own_costs(base), own_costs(base._replace(**{name: 10 * value}))
            start, step, called = (
                f"{after / before:.1f}x ({before:,.0f} to {after:,.0f} {unit})"
                for before, after, unit in zip(small, large, ("ms", "ms", "calls"), strict=True)
            )
            print(f"{name} {value} to {10 * value}: the start {start}, a step {step} and {called}; target 10x")
