"""Gives each engine a seed of its own for what its forward passes draw, such as dropout masks.

A seed follows from the state of torch's generator, so `torch.manual_seed` repeats it. No two open engines share one,
and an engine that drew numbers moves the generator on as it closes, so that the next one draws others.
"""

import random
import zlib
from collections.abc import Callable

import numpy as np
import torch

from phalanx.runtime.device import random_state, set_random_state

_in_use: set[int] = set()


def unused_seed() -> int:
    seed = hash((torch.initial_seed(), zlib.crc32(torch.get_rng_state().numpy().tobytes())))
    while seed in _in_use:
        seed = hash((seed, 1))
    return seed


def hold_seed(seed: int) -> None:
    _in_use.add(seed)


def release_seed(seed: int) -> None:
    _in_use.discard(seed)


def advance_global_rng() -> None:
    torch.rand((), device="cpu")


def generator_states(device: torch.device) -> list[bytes]:
    """Returns the states of torch's global generators, which change with every draw."""
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), random_state(device)) if state is not None]


def keep_torch_generators(device: torch.device) -> Callable[[], None]:
    """Returns a function that makes torch's global generators repeat their numbers."""
    on_cpu, on_device = torch.get_rng_state(), random_state(device)

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        set_random_state(device, on_device)

    return restore


def keep_generators(device: torch.device) -> Callable[[], None]:
    """The same for those of torch, Python and numpy."""
    restore_torch, of_python, of_numpy = keep_torch_generators(device), random.getstate(), np.random.get_state()

    def restore() -> None:
        restore_torch()
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return restore
