"""A small job with one fault planted in it. It is also a script: `faults.py LAYOUT FAULT RANK FOLDER [TIMEOUT]`."""

import ctypes
import errno
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import phalanx
from phalanx.checkpoint import saving
from phalanx.distributed import Group
from phalanx.distributed.transports.single_rank import DONE

TENSOR = {"size": 2, "plan": {"*.up": "colwise", "*.down": "rowwise"}}
LAYOUTS = {
    "data": (3, {"zero": {"stage": 3}}),
    "pair": (2, {"zero": {"stage": 3}}),
    "pipeline": (3, {"pipeline": {"size": 3, "schedule": "1f1b"}}),
    "3d": (8, {"pipeline": {"size": 2, "schedule": "1f1b"}, "tensor": TENSOR, "zero": {"stage": 1}}),
}
STEPS, FAULTY_STEP = 6, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(Planted.apply(self.up(x)).relu())


class Planted(torch.autograd.Function):
    """Only a stage's own layers run backward, and the model's Python state stays as it is."""

    action = None

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        action, Planted.action = Planted.action, None
        if action:
            action()
        return gradient


def bad_input():
    raise ValueError("row 17 makes no sense")


def endless_loop():
    while True:
        time.sleep(0.001)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def skip_a_collective():
    """The next one on the device, or under a plain pipeline the next sum."""
    original = Group._collective

    def skipping(group, kind, *arguments, **options):
        if kind == "exchange" or group.size == 1:
            return original(group, kind, *arguments, **options)
        Group._collective = original
        return DONE

    Group._collective = skipping


def fill_the_disk():
    def write_file(path, pieces):
        yield
        raise OSError(f"cannot write {path}: {os.strerror(errno.ENOSPC)}")

    saving.write_file = write_file


FAULTS = {
    "none": lambda: None,
    "exception": bad_input,
    "sigkill": lambda: signal.raise_signal(signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "sigstop": lambda: signal.raise_signal(signal.SIGSTOP),
    "loop": endless_loop,
    "gil": hold_the_gil,
    "skip": skip_a_collective,
    "exit": sys.exit,
    "slow": lambda: time.sleep(0.7),
    "disk": fill_the_disk,
}


def train(layout, fault, culprit, folder, timeout=3, device="cpu"):
    """The fault strikes once in the folder's life, so a job that is restarted gets through."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(6)))
    config = {**LAYOUTS[layout][1], "device": device, "timeout": float(timeout), "run_dir": folder}
    optimizer, struck = torch.optim.SGD(model.parameters(), lr=0.01), Path(folder, "struck")
    engine = phalanx.Engine(model, optimizer, config, loss_fn=nn.functional.mse_loss)
    samples = torch.randn(STEPS, 12, 8)
    engine.load(Path(folder, "checkpoints"), missing_ok=True)

    def strike():
        struck.write_text(str(time.time()))
        FAULTS[fault]()

    for step in range(engine.steps + 1, STEPS + 1):
        if engine.rank == int(culprit) and (fault == "slow" or (step == FAULTY_STEP and not struck.exists())):
            Planted.action = strike
        batch = samples[step - 1, engine.data_rank :: engine.data_size]
        result = engine.train_step(batch, batch.roll(1, 1))
        if step % 2 == 0:
            engine.save(Path(folder, "checkpoints"))
    if engine.is_main:
        print(f"finished on {os.environ.get('WORLD_SIZE')} ranks with loss {result.loss:.6f}", flush=True)
    engine.close()


def plain_loss():
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for samples in torch.randn(STEPS, 12, 8):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(samples), samples.roll(1, 1))).backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    train(*sys.argv[1:])
