"""Everything that differs between CPU and CUDA, apart from the transports and the fused update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from phalanx.errors import ConfigError


def pick_device(setting: str, local_rank: int) -> torch.device:
    """This rank's device, made current. Ranks share the cards in turn when there are fewer cards than ranks."""
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    cards = torch.cuda.device_count()
    index = int(setting.removeprefix("cuda:")) if ":" in setting else local_rank % max(cards, 1)
    if index >= cards:
        raise ConfigError(f"device: {setting} was asked for, but torch sees {cards} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions a CPU emulates bf16, several times slower than it runs fp32.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draws random numbers from `seed`, and leaves the script's own stream where it was."""
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(seed)
        yield
