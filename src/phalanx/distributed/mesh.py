"""Which rank is where, and the groups that join them. Each engine has a mesh of its own.

Ranks are nearer the more they exchange: a tensor group's are neighbours, then come the data ranks of a stage, then the
stages. Idle ranks come last.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from phalanx.config import Config
from phalanx.distributed import Group, Monitor, connect, join_world, shutdown
from phalanx.distributed.consistency import first_unlike
from phalanx.distributed.world import node_identity
from phalanx.errors import ConfigError, UsageError, warn
from phalanx.runtime.device import has_fast_bf16, pick_device
from phalanx.runtime.rng import hold_seed, release_seed, unused_seed

NODE_LOCAL_KEYS: Any = {"device": True, "run_dir": True, "zero": {"offload_dir"}}


@dataclass(frozen=True)
class Mesh:
    host: Group  # every rank, on the CPU: votes and small agreements
    data: Group  # the ranks that run the same stages; an idle rank is alone in this and the following
    shards: Group  # the data ranks that hold one copy of the sharded state between them
    replicas: Group  # the data ranks that hold the same shards
    tensor: Group  # the ranks that run the same stages on the same data, each with a part of the layers
    tensor_host: Group  # the same ranks, on the CPU
    pipeline: Group  # the ranks that run one copy of the model between them
    headers: Group  # the same ranks, on the CPU
    ties: Mapping[tuple[int, ...], Group]  # ranks of the pipeline that hold copies of a parameter
    alone: Group
    saves: Group  # every rank again, for the thread of a background save
    data_size: int
    tensor_size: int
    pipeline_size: int
    device: torch.device
    precision: str
    seed: int  # rank 0's
    watch: Monitor

    @property
    def groups(self) -> list[Group]:
        """Those of the threads that train."""
        pipeline = (*self.ties.values(), self.headers, self.pipeline, self.tensor_host, self.tensor)
        return list(dict.fromkeys((*pipeline, self.replicas, self.shards, self.data, self.host)))

    @property
    def rank(self) -> int:
        return self.host.rank

    @property
    def working(self) -> int:
        """How many ranks are not idle."""
        return self.data_size * self.tensor_size * self.pipeline_size

    @property
    def idle(self) -> bool:
        return self.rank >= self.working

    @property
    def has_idle_ranks(self) -> bool:
        return self.host.size > self.working

    @property
    def share(self) -> int:
        """Which of a batch's shares is this rank's. An idle rank's lies past the end."""
        return self.rank if self.idle else self.data.rank

    @property
    def transport(self) -> str:
        """The name of the one that the user is told of."""
        group = self.pipeline if self.pipeline_size > 1 else self.tensor if self.tensor_size > 1 else self.data
        return group.transport_name

    def leader_of(self, rank: int) -> int:
        """The first rank that has the same data."""
        return rank if rank >= self.working else rank // self.tensor_size % self.data_size * self.tensor_size

    def of_data_ranks(self, by_rank: Sequence[Any], pipeline_rank: int | None = None) -> Sequence[Any]:
        """The values of the ranks at one place in the pipeline: by default, this rank's."""
        stride = self.data_size * self.tensor_size
        first = stride * (self.pipeline.rank if pipeline_rank is None else pipeline_rank)
        return by_rank[first + self.tensor.rank : first + stride : self.tensor_size]

    def warn(self, message: str) -> None:
        """Warns once for the job, of something that all ranks know."""
        if self.rank == 0:
            warn(message)

    def shut_down(self) -> None:
        """Before `close`, when all ranks close together. Collective."""
        for group in self.groups:
            group.shut_down()

    def close(self) -> None:
        """Does not wait for other ranks. May be called again."""
        self.watch.close()  # first, since after an alarm the others must find this rank where it was
        for group in (self.saves, *self.groups):
            group.close()
        shutdown.await_aborts()
        release_seed(self.seed)


def build_mesh(config: Config, model_facts: Mapping[str, str], ties: Sequence[tuple[int, ...]] = ()) -> Mesh:
    """Connects the ranks, once they are known to hold the same config and the same `model_facts`."""
    world = join_world(config.timeout)
    grid = _grid(config, world.size)
    depth, size, width = grid.shape
    device = pick_device(config.device, world.local_rank)
    with ExitStack() as on_failure:
        watch = Monitor(world, config.timeout, config.run_dir)
        on_failure.callback(watch.close)

        def join(name: str, *teams: Sequence[int], host: bool = False, roomy: bool = False) -> Group:
            """This rank's group, of several with one purpose. A rank in none of them is alone."""
            transport = "auto" if host and config.transport == "shm" else config.transport
            options: dict[str, Any] = {
                "device": device,
                "transport": transport,
                "timeout": config.timeout,
                "host": host,
                "roomy": roomy,
                "watched": True,
            }
            groups = []
            for team in teams:
                groups.append(connect(world, team, name=name, **options))
                on_failure.callback(groups[-1].close)
                if host:
                    shutdown.close_before_exit_waits(groups[-1])
            return max(groups, key=lambda group: group.size)

        host = join("host", range(world.size), host=True)
        shared = config.model_dump(exclude=NODE_LOCAL_KEYS)
        settings = {f"the setting {key}": str(value) for key, value in shared.items()}
        _require_same(host, {**settings, "the device": device.type, **model_facts})
        seeds, fast_bf16 = zip(*host.exchange([unused_seed(), has_fast_bf16(device)], what="start"), strict=True)
        shards = data = join("data", *_lines(grid, 1))
        replicas = alone = join("alone", [world.rank])
        if config.zero.stage and config.zero.replicas > 1:  # neighbours share a host, and so share the shards
            finer = grid.reshape(depth, config.zero.replicas, -1, width)
            shards, replicas = join("shards", *_lines(finer, 2)), join("replicas", *_lines(finer, 1))
        tensor = tensor_host = alone
        if width > 1:
            _require_one_host_each(host, teams := _lines(grid, 2))
            tensor, tensor_host = join("tensor", *teams), join("tensor on the host", *teams, host=True)
            tensor.in_lockstep = tensor_host.in_lockstep = True
        pipelines = _lines(grid, 0)
        pipeline = join("pipeline", *pipelines, roomy=True) if depth > 1 else alone
        headers = join("headers", *pipelines, host=True, roomy=True) if depth > 1 else alone
        tied = {
            tie: pipeline if len(tie) == depth else join("ties", *([line[at] for at in tie] for line in pipelines))
            for tie in ties
        }
        saves = join("saves", range(world.size), host=True)
        on_failure.pop_all()
    precision = config.precision if config.precision != "auto" else "bf16" if all(fast_bf16) else "fp32"
    groups = host, data, shards, replicas, tensor, tensor_host, pipeline, headers, tied, alone, saves
    mesh = Mesh(*groups, size, width, depth, device, precision, seeds[0], watch)
    hold_seed(mesh.seed)
    if mesh.has_idle_ranks:
        layout = f"data_size is {size}" + "".join(f" and {key} {n}" for key, n in _above_one(1, depth, width))
        mesh.warn(f"{layout}, so {world.size - mesh.working} of the {world.size} ranks are idle")
    return mesh


def _grid(config: Config, ranks: int) -> Any:
    """The working ranks, by place in the pipeline, data rank and tensor rank."""
    width, depth = config.tensor.size, config.pipeline.size
    size = max(ranks // (width * depth), 1) if config.data_size == "auto" else config.data_size
    if size * width * depth > ranks:
        (key, n), *others = _above_one(size, depth, width)
        times = "".join(f" times {key} {n}" for key, n in others)
        raise ConfigError(f"{key}: {n}{times} is more than the {ranks} ranks of this job")
    if size % config.zero.replicas:
        fitting = fitting_sizes(size)
        raise ConfigError(f"zero.replicas: {config.zero.replicas} does not divide the {size} data ranks; try {fitting}")
    return np.arange(depth * size * width).reshape(depth, size, width)


def _above_one(size: int, depth: int, width: int) -> list[tuple[str, int]]:
    return [(key, n) for key, n in (("data_size", size), ("pipeline.size", depth), ("tensor.size", width)) if n > 1]


def _lines(grid: Any, dim: int) -> list[list[int]]:
    return np.moveaxis(grid, dim, -1).reshape(-1, grid.shape[dim]).tolist()


def _require_one_host_each(host: Group, teams: Sequence[Sequence[int]]) -> None:
    hosts = host.exchange(node_identity(), what="start")
    for team in (team for team in teams if len({hosts[rank] for rank in team}) > 1):
        common = math.gcd(*(len(list(run)) for _, run in groupby(hosts)))
        raise ConfigError(
            f"tensor.size: {len(team)} would join ranks {team[0]} to {team[-1]}, which are on different hosts, and "
            f"every layer would wait for the network; try {fitting_sizes(common)}"
        )


def fitting_sizes(count: int, least: int = 1) -> str:
    """Those that divide `count`, for a message."""
    return ", ".join(str(size) for size in range(least, count + 1) if count % size == 0)


def _require_same(host: Group, facts: Mapping[str, str]) -> None:
    if not (unlike := first_unlike(host, facts, "start", in_order=True)):
        return
    odd, first, other = unlike
    for key in first | other:
        if first.get(key) != other.get(key):
            raise UsageError(
                f"ranks must start alike, but {key} is {first.get(key, 'absent')} on rank 0 "
                f"and {other.get(key, 'absent')} on rank {odd}"
            )
    raise UsageError(f"ranks must start alike, but ranks 0 and {odd} define their parameters in different orders")
