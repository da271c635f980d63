"""Models of three stages whose data takes every route but the plain one."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from phalanx import pipe_split

WIDTH = 6


class Three(nn.Module):
    def __init__(self, block=lambda: nn.Linear(WIDTH, WIDTH)):
        super().__init__()
        self.a, self.b, self.c = block(), block(), block()

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).tanh())


class Choice(NamedTuple):
    index: torch.Tensor
    keep: torch.Tensor
    top: float


@dataclass
class Bundle:
    hidden: torch.Tensor
    choice: Choice
    note: str


class Chooser(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return Bundle(hidden, Choice(hidden.argmax(1, keepdim=True), hidden > 0, 2.0), "twice")


class ManyKinds(Three):
    """Integers, booleans, a detached and a transposed tensor, an empty one, and plain values."""

    def __init__(self):
        super().__init__()
        self.a = Chooser(WIDTH, WIDTH)

    def forward(self, x):
        bundle = self.a(x)
        fixed, turned, nothing = bundle.hidden.detach().cos(), (2 * bundle.hidden).T, bundle.hidden[:, :0]
        unused = bundle.hidden.exp()  # noqa: F841
        x = self.b(bundle.hidden) * bundle.choice.keep * (bundle.choice.top if bundle.note == "twice" else 0)
        x = self.c(x) + fixed + turned.T.view(-1).view(x.shape) + nothing.sum()
        return x + x.gather(1, bundle.choice.index)


class Branching(Three):
    """Only some samples make the last stage read a value and a weight of the first."""

    def forward(self, x):
        early = self.a(x)
        rare = bool(x[0, 0] > 0.3)
        x = self.c(self.b(early.tanh()))
        return x + early @ self.a.weight if rare else x


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, notes):
        x = super().forward(x)
        self.penalty = x.square().mean(1, keepdim=True)
        notes["sums"].append(x.sum(1, keepdim=True))
        notes["count"] += 1
        return x.tanh()


class SideEffects(Three):
    """By an attribute, an argument, a hook and a closure."""

    def __init__(self):
        super().__init__(Noting)
        self.stem = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.seen = seen = []
        self.stem[1].register_forward_hook(lambda module, args, output: seen.append(output))

    def forward(self, x):
        self.seen.clear()
        notes = {"sums": [], "count": 0}
        x = self.c(self.b(self.a(self.stem(x), notes), notes), notes)
        return x + self.a.penalty + self.b.penalty + sum(notes["sums"]) / notes["count"] + self.seen[0]


class RarelyNoting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.note = None

    def forward(self, x, notes=None):
        hidden = super().forward(x)
        if x[0, 0] > 0.3 and notes is None:
            self.note = hidden.square()
        elif x[0, 0] > 0.3:
            notes.append(hidden.square())
        return hidden


class RareNote(Three):
    def __init__(self):
        super().__init__()
        self.a = RarelyNoting()

    def forward(self, x):
        return self.c(self.b(self.a(x, notes := []))) + sum(notes)


class RareAttribute(RareNote):
    def forward(self, x):
        self.a.note = None
        x = self.c(self.b(self.a(x)))
        return x if self.a.note is None else x + self.a.note


class InPlace(Three):
    """A value is changed by the stage that it passes, and so are the inputs."""

    def forward(self, x):
        x = x.clamp_(-1, 1)
        total = self.a(x)
        total += self.b(x).relu_()
        return self.c(x) * total


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return -grad * weight, (grad * x).sum(0)


class OwnFunctions(Three):
    def forward(self, x):
        x = Reversed.apply(self.a(x), self.a.bias)
        x.register_hook(lambda grad: 3 * grad) if x.requires_grad else None
        x = checkpoint(self.b, x, use_reentrant=False)
        return self.c(Reversed.apply(x, self.a.bias))


class Detached(Three):
    """No gradient leaves the last stage."""

    def forward(self, x):
        with torch.no_grad():
            x = self.b(self.a(x))
        return self.c(x)


class BackToFront(nn.Module):
    """Defined in another order than it runs, and with code that a dry run cannot follow."""

    def __init__(self):
        super().__init__()
        self.last, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        assert isinstance(x, torch.Tensor)
        return self.last(self.c(self.b(self.a(self.first(x))))) * self.gain


def split_here(x):
    pipe_split()
    return x


class MarkedBlock(nn.Sequential):
    def forward(self, x):
        return self[1](split_here(self[0](x)).tanh()) + x


class MarksInside(nn.Module):
    """Marks in a helper, in a block, in a loop, and behind checks of the input."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(MarkedBlock(nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH)) for _ in range(2))

    def forward(self, x, scale=None):
        samples, width = x.shape
        assert x.dim() == 2
        if width != WIDTH:
            raise ValueError("wrong width")
        x = x + torch.arange(width, device=x.device) / max(samples, samples) * 0
        for block in self.blocks:
            x = block(x)
        return x if scale is None else x * scale


class Counting(Three):
    """The first stage moves a buffer, and the last reads its new value."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class SharedBuffer(Three):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        x = self.c(self.b(self.a(x + self.level)))
        self.level.add_(x.detach().mean())
        return x


class Aliased(Three):
    def forward(self, x):
        whole = self.a(x)
        half = whole[:, :3]
        x = self.b(x)
        half.mul_(2)
        return self.c(x) + whole


class Unseeded(Three):
    def forward(self, x):
        weight = random.Random().random()
        return super().forward(x * weight) * weight


class InnerGradient(Three):
    def forward(self, x):
        hidden = self.a(x)
        energy = self.c(self.b(hidden)).sum()
        return torch.autograd.grad(energy, hidden, create_graph=True)[0]


class Reentrant(Three):
    def forward(self, x):
        x = self.a(x)
        for block in (self.b, self.c):
            x = checkpoint(block, x, use_reentrant=True)
        return x


class Skipping(Three):
    def forward(self, x):
        return self.b(self.a(x)) if isinstance(x, torch.Tensor) else self.c(self.b(self.a(x)))


class Sparse(Three):
    def forward(self, x):
        sparse = x.to_sparse()
        return self.c(self.b(self.a(x))) + sparse.to_dense()
