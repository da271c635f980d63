"""Which rank is where, and the groups that join them. Each engine has a mesh of its own."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from phalanx.comm import Group, connect, join_world
from phalanx.config import Config
from phalanx.device import has_fast_bf16, pick_device
from phalanx.errors import ConfigError, UsageError, warn


@dataclass(frozen=True)
class Mesh:
    host: Group  # every rank, on the CPU: votes and small agreements
    data: Group  # the ranks that train; an idle rank is alone in its own
    data_size: int
    device: torch.device
    precision: str
    seed: int  # rank 0's

    @property
    def rank(self) -> int:
        return self.host.rank

    @property
    def idle(self) -> bool:
        return self.rank >= self.data_size

    @property
    def has_idle_ranks(self) -> bool:
        return self.host.size > self.data_size

    def warn(self, message: str) -> None:
        """Warns once for the job, of something that all ranks know."""
        if self.rank == 0:
            warn(message)

    def close(self) -> None:
        self.data.close()
        self.host.close()


def build_mesh(config: Config, model_facts: Mapping[str, str]) -> Mesh:
    """Connects the ranks, once they are known to hold the same config and the same `model_facts`."""
    world = join_world(config.timeout)
    size = world.size if config.data_size == "auto" else config.data_size
    if size > world.size:
        raise ConfigError(f"data_size: {size} is more than the {world.size} ranks of this job")
    device = pick_device(config.device, world.local_rank)
    with ExitStack() as on_failure:
        host = connect(
            world,
            range(world.size),
            name="host",
            device=torch.device("cpu"),
            transport="torch" if config.transport == "torch" else "auto",
            timeout=config.timeout,
            host=True,
        )
        on_failure.callback(host.close)
        settings = {f"the setting {key}": str(value) for key, value in config.model_dump(exclude={"device"}).items()}
        _require_same(host, {**settings, "the device": device.type, **model_facts})
        seeds, fast_bf16 = zip(*host.exchange([torch.initial_seed(), has_fast_bf16(device)], what="start"), strict=True)
        data = connect(
            world, range(size), name="data", device=device, transport=config.transport, timeout=config.timeout
        )
        on_failure.pop_all()
    precision = config.precision if config.precision != "auto" else "bf16" if all(fast_bf16) else "fp32"
    mesh = Mesh(host, data, size, device, precision, seeds[0])
    if mesh.has_idle_ranks:
        mesh.warn(f"data_size is {size}, so {world.size - size} of the {world.size} ranks are idle")
    return mesh


def first_odd(by_rank: Sequence[object]) -> int:
    """The first rank whose value is not rank 0's, or 0."""
    return next((rank for rank, value in enumerate(by_rank) if value != by_rank[0]), 0)


def _require_same(host: Group, facts: Mapping[str, str]) -> None:
    digests = host.exchange(hashlib.sha256(json.dumps(facts).encode()).hexdigest(), what="start")
    if not (odd := first_odd(digests)):
        return
    everyone = host.exchange(facts if host.rank in (0, odd) else None, what="start")
    first, other = everyone[0], everyone[odd]
    for key in first | other:
        if first.get(key) != other.get(key):
            raise UsageError(
                f"ranks must start alike, but {key} is {first.get(key, 'absent')} on rank 0 "
                f"and {other.get(key, 'absent')} on rank {odd}"
            )
    raise UsageError(f"ranks must start alike, but ranks 0 and {odd} define their parameters in different orders")
