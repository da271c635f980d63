"""Models of four blocks that keep Python state between their blocks, or between forwards."""

import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from phalanx import pipe_split

WIDTH = 6
PENALTIES = []
FORWARDS = 0


def reset():
    global FORWARDS
    PENALTIES.clear()
    Ledger.entries.clear()
    FORWARDS = 0


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Four(nn.Module):
    block = first = staticmethod(linear)

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = self.first(), self.block(), self.block(), self.block()
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x, *more):
        for block in (self.a, self.b, self.c, self.d):
            x = block(x, *more).tanh()
        return x

    def loss(self, output, target):
        return F.mse_loss(output, target)

    def between_steps(self):
        pass


def is_rare(x):
    """True of no micro-batch of the first step."""
    return len(x) > 1


class WarmingUp(Four):
    def prepare(self):
        self.forwards, self.schedule = 0, SimpleNamespace(forwards=[0])

    def forward(self, x):
        global FORWARDS
        self.forwards, FORWARDS = self.forwards + 1, FORWARDS + 2
        self.schedule.forwards[0] += 1
        return super().forward(x * min(self.forwards / 5, 1)) + self.schedule.forwards[0] / FORWARDS

    def loss(self, output, target):
        return super().loss(output, target) * self.forwards

    def between_steps(self):
        self.forwards //= 2


class CountingBlock(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class CountingBlocks(Four):
    block = first = CountingBlock


class Table(nn.Module):
    """Grows with the input, as a table of rotations does. The multiplication shifts the names of later values."""

    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, samples):
        if self.table is None or len(self.table) < samples:
            self.table = (torch.arange(1.0, samples + 1) * 0.1)[:, None]
        return self.table[:samples] * 2


class LazyCaches(Four):
    def prepare(self):
        self.positions, self.masks = Table(), {}

    def forward(self, x):
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), WIDTH).tril()
        positions = self.positions(len(x))
        return super().forward(x + positions) * self.masks[len(x)] + positions


class Ledger:
    entries = []  # noqa: RUF012

    @classmethod
    def add(cls, value):
        cls.entries.append(value)


class Reporting(Block):
    """Keeps the very tensors that it takes and returns."""

    def forward(self, x):
        PENALTIES.append(hidden := super().forward(x))
        Ledger.add(x)
        return hidden


class DrainedGlobals(Four):
    block = first = Reporting

    def loss(self, output, target):
        penalty = sum(hidden.square().mean() for hidden in PENALTIES + Ledger.entries)
        reset()
        return super().loss(output, target) + penalty


class DrainedAttribute(Four):
    def prepare(self):
        self.taken = deque()
        for block in (self.a, self.b, self.c):
            block.register_forward_pre_hook(partial(self._take, 0.5))

    def _take(self, weight, block, args):
        self.taken.append(args[0] * weight)

    def forward(self, x):
        x = super().forward(x) + sum(self.taken) / len(self.taken)
        self.taken = deque()
        return x


class HookedInputs(Four):
    def prepare(self):
        self.a = nn.Sequential(linear(), linear())
        seen = {}
        self.a[1].register_forward_pre_hook(lambda _, args: seen.update(input=args[0]))
        self.recall = lambda: seen["input"]

    def forward(self, x):
        return super().forward(x) + self.recall()


class Notes:
    __slots__ = ("count", "unset")


class Counter(Block):
    def forward(self, x, notes):
        notes.count += 1
        return super().forward(x)


class Slotted(Four):
    block = first = Counter

    def forward(self, x):
        (notes := Notes()).count = 0
        return super().forward(x, notes) * notes.count


class Tagging(Block):
    def forward(self, x):
        (hidden := super().forward(x)).gain = 3
        return hidden


class Tagged(Four):
    first = Tagging

    def forward(self, x):
        hidden = self.a(x)
        return self.d(self.c(self.b(hidden))) * getattr(hidden, "gain", 1)


class RarelyReporting(Block):
    def __init__(self):
        super().__init__()
        self.report = SimpleNamespace(penalties={"size": 0.0})

    def forward(self, x):
        hidden = super().forward(x)
        if is_rare(x):
            self.report.penalties["size"] = hidden.square()
        return hidden


class RareReport(Four):
    first = RarelyReporting

    def forward(self, x):
        self.a.report.penalties["size"] = 0.0
        return super().forward(x) + self.a.report.penalties["size"]


class RareBuffer(Four):
    def prepare(self):
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        x = super().forward(x)
        if is_rare(x):
            self.total.add_(x.detach().sum())
        return x


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.generator, self.average = torch.Generator().manual_seed(1), torch.zeros(WIDTH)
        self.pythons, self.numpys = random.Random(2), np.random.default_rng(3)

    def forward(self, x):
        self.average.lerp_(x.detach().mean(0), 0.5)
        noise = torch.rand(x.shape, generator=self.generator) * self.pythons.random() * self.numpys.random()
        return super().forward(x + noise - self.average)


class OwnGenerators(Four):
    block = first = Noisy


class Scaled(Block):
    def forward(self, x):
        return super().forward(x * self.context["scale"]).sin() * self.shift


class RecomputedWithContext(Four):
    """Backward reads the attributes again."""

    block = first = Scaled

    def prepare(self):
        self.a.context = self.b.context = self.c.context = self.d.context = {}

    def forward(self, x):
        self.a.context["scale"] = x.mean()
        for block in (self.a, self.b, self.c, self.d):
            block.shift = float(self.a.context["scale"].abs()) + 1
        x = checkpoint(self.a, x, use_reentrant=False)
        return checkpoint(self.d, self.c(self.b(x)), use_reentrant=False)


class CentredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, output, target):
        self.calls += 1
        self.centre.lerp_(target.mean(0), 0.5)
        return F.mse_loss(output, target - self.centre) * self.calls


class WithStatefulLoss(Four):
    def prepare(self):
        vars(self)["loss"] = CentredLoss()


class WithWrappedLoss(Four):
    def prepare(self):
        criterion = CentredLoss()
        self.loss = lambda output, target, weights=[1.0]: weights.append(2) or criterion(output, target) * len(weights)


class HoldingData(Four):
    """Nothing here changes, and none of it may be copied whole or made dense."""

    def prepare(self):
        self.graph = torch.sparse_coo_tensor([[0], [1]], [2.0], (1 << 24, 1 << 24), check_invariants=True)
        self.table, self.words = torch.ones(WIDTH).to(torch.float8_e4m3fn), dict.fromkeys(range(10_000))
        self.a.scale = self.d.scale = torch.tensor(2.0, dtype=torch.float64)

    def forward(self, x):
        self.a.scale = self.a.scale.float()
        x = super().forward(x * self.a.scale * self.table.float())
        self.d.scale = self.d.scale.float()
        return x * self.d.scale * torch.sparse.sum(self.graph)


class Scripted(Four):
    def prepare(self):
        self.b = torch.jit.script(nn.Sequential(linear(), nn.Tanh()))


class MarkedWithKeywords(Four):
    def forward(self, *, x):
        if x.dim() != 2:
            raise ValueError(f"{x.sum():.1f} is no matrix")
        x = self.b(self.a(x)) * float(x.shape[-1]) / int(x.size(0))
        pipe_split()
        return self.d(self.c(x))


class MarkedBeyondDryRun(Four):
    def forward(self, x):
        if not x.dim():
            raise ValueError("a scalar")
        x = self.b(self.a(x))
        pipe_split()
        return {2: self.c}[x.dim()](x)


class Drawing(Block):
    def forward(self, x):
        return super().forward(x) + 0 * (random.random() + np.random.rand())


class GlobalGenerators(Four):
    block = first = Drawing

    def prepare(self):
        self.draws = []

    def forward(self, x):
        x = self.a(x)
        self.draws.append(draw := random.random() + np.random.rand())
        return self.d(self.c(self.b(x * draw)))


class RarelyDrawing(Block):
    def forward(self, x):
        return super().forward(x) + 0 * (random.random() if is_rare(x) else 0)


class RareDraw(GlobalGenerators):
    block = first = RarelyDrawing


class Feedback(Four):
    def prepare(self):
        self.previous = torch.zeros(WIDTH)

    def forward(self, x):
        x = super().forward(x + self.previous)
        self.previous = x.detach().mean(0)
        return x


class FeedbackList(Four):
    def prepare(self):
        self.memory = [torch.zeros(WIDTH)]

    def forward(self, x):
        x = super().forward(x + self.memory[-1])
        self.memory.append(x.detach().mean(0))
        return x


class SharedAverage(Four):
    def prepare(self):
        self.average = torch.zeros(WIDTH)

    def forward(self, x):
        self.average.add_(x.mean(0))
        return super().forward(x) + self.average


class RareSharedBuffer(RareBuffer):
    def forward(self, x):
        return super().forward(x + self.total)


class UnreadStatistics(Four):
    """The last stage sets what the first never reads, or overwrites before it does."""

    def prepare(self):
        self.a.gain, self.calls, self.penalty, self.stats = 1.0, 0, 0.0, {"first": 0, "last": 0.0}

    def forward(self, x):
        self.penalty = 0.5
        self.stats["first"] += 1
        x = super().forward(x * self.penalty * self.stats["first"])
        self.a.gain = self.stats["last"] = x.sum().item()
        self.calls += 1
        self.penalty += x.square().mean()
        return x * self.calls + self.penalty


class LateState(Four):
    """The last stage calls `store`, and the first `read`."""

    def __init__(self, store, read):
        super().__init__()
        self.store, self.read = store, read
        self.a.gain, self.stats, self.hidden, self.warm = 1.0, {"gains": [1.0]}, None, False

    def forward(self, x):
        x = super().forward(self.read(self, x))
        self.store(self, x.detach())
        return x


def store_gain(model, x):
    model.a.gain = x.sum().item()


def store_item(model, x):
    model.stats["gains"][0] = x.sum().item()


def store_hidden(model, x):
    model.hidden = x.mean(0), x.sum(0)


def store_flag(model, x):
    model.warm = True


def store_on_last_block(model, x):
    model.d.mean = x.mean(0)


def store_global(model, x):
    global FORWARDS
    FORWARDS += 1


class Writing(Four):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        hidden = self.c(self.b(self.a(x)))
        with torch.no_grad():
            self.write(self.d.bias)
        return self.d(hidden)


class WritingInputs(Four):
    def forward(self, x):
        x.data.clamp_(-1, 1)
        return super().forward(x) + x


class CheckpointAroundSplit(Four):
    def forward(self, x):
        return self.d(checkpoint(lambda hidden: self.c(self.b(hidden).sin()), self.a(x), use_reentrant=False))
