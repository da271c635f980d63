"""An engine's ranks on named axes, and the process groups along them. Each engine has a mesh of its own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, NamedTuple

from phalanx.config import Config
from phalanx.distributed import shutdown
from phalanx.distributed.connection import connect
from phalanx.distributed.consistency import require_same_start
from phalanx.distributed.grid import (
    AXES,
    BATCH,
    CONTEXT,
    COPIES,
    EXPERT,
    PIPELINE,
    REPLICA,
    SHARD,
    TENSOR,
    RankGrid,
    divisors,
)
from phalanx.distributed.group import Group
from phalanx.distributed.monitor import Monitor
from phalanx.distributed.synchronizer import Synchronizer
from phalanx.distributed.world import join_world, node_identity
from phalanx.errors import ConfigError, warn
from phalanx.runtime.device import has_fast_bf16, pick_device
from phalanx.runtime.rng import hold_seed, release_seed, unused_seed

NODE_LOCAL_KEYS: Any = {"device": True, "run_dir": True, "zero": {"offload_dir"}}


class BucketGroups(NamedTuple):
    """The ranks over which a bucket's gradient is summed."""

    shards: Group  # they hold one copy of its state between them
    replicas: Group  # they hold the same shard


class Mesh:
    """Connecting is collective. An idle rank is alone in every group but `host` and `saves`."""

    def __init__(self, config: Config, model_facts: Mapping[str, str], ties: Sequence[tuple[int, ...]] = ()) -> None:
        """`model_facts` must be equal on all ranks. Each of `ties` lists pipeline ranks that share a parameter."""
        self._config, self._world = config, join_world(config.timeout)
        self.grid = RankGrid.of(config, self._world.size)
        self.rank, self.device = self._world.rank, pick_device(config.device, self._world.local_rank)
        self.data_size, self.working = self.grid.size(*BATCH), self.grid.size(*AXES)  # the rest are idle
        self.tensor_size, self.pipeline_size = self.grid.size(TENSOR), self.grid.size(PIPELINE)
        self.expert_size, self.context_size = self.grid.size(EXPERT), self.grid.size(CONTEXT)
        self.idle, self.has_idle_ranks = self.rank >= self.working, self._world.size > self.working
        self._connected: list[Group] = []
        with ExitStack() as self._on_failure:
            self._monitor = Monitor(self._world, config.timeout, config.run_dir)
            self._on_failure.callback(self._monitor.close)
            self.host = self._connect("host", [range(self._world.size)], on_cpu=True)  # every rank
            self._agree_on_start(model_facts)
            self._connect_axes(ties)
            self._groups = self._connected[::-1]  # of the threads that train
            self.saves = self._connect("saves", [range(self._world.size)], on_cpu=True)  # for a background save
            self._on_failure.pop_all()
        self.sync = Synchronizer(self.host, self._groups)
        hold_seed(self.seed)
        if self.has_idle_ranks:
            sizes = {axis: self.grid.size(axis) for axis in (PIPELINE, CONTEXT, TENSOR)}
            others = "".join(f" and {axis}.size {size}" for axis, size in sizes.items() if size > 1)
            idle = self._world.size - self.working
            self.warn(f"data_size is {self.data_size}{others}, so {idle} of the {self._world.size} ranks are idle")

    @property
    def share(self) -> int:
        """Which share of the global batch is this rank's. An idle rank's lies past the end."""
        return self.rank if self.idle else self.grid.index(self.rank, *BATCH)

    @property
    def transport(self) -> str:
        """The name of the transport that the user is told of."""
        return next((g for g in (self.pipeline, self.tensor) if g.size > 1), self.copies).transport_name

    def bucket_groups(self, *, sharded: bool, experts: bool = False) -> BucketGroups:
        """With `experts`, the groups of a bucket whose parameters are split over the expert axis."""
        if sharded:
            return BucketGroups(self._expert_shards if experts else self._shards, self._replicas)
        return BucketGroups(self.alone, self.expert_copies if experts else self.copies)

    def leader_of(self, rank: int) -> int:
        """Returns the first rank that has the same samples."""
        return rank if rank >= self.working else self.grid.peer(0, BATCH, self.grid.index(rank, *BATCH))

    def of_data_ranks(self, by_rank: Sequence[Any], pipeline_rank: int | None = None) -> Sequence[Any]:
        """Picks the values of this rank's data-parallel group, or of that group at another place in the pipeline."""
        rank = 0 if self.idle else self.rank
        if pipeline_rank is not None:
            rank = self.grid.peer(rank, (PIPELINE,), pipeline_rank)
        return [by_rank[self.grid.peer(rank, BATCH, index)] for index in range(self.data_size)]

    def of_copies(self, by_rank: Sequence[Any]) -> Sequence[Any]:
        """Picks the values of the ranks in `copies`."""
        rank = 0 if self.idle else self.rank
        return [by_rank[self.grid.peer(rank, COPIES, index)] for index in range(self.grid.size(*COPIES))]

    def warn(self, message: str) -> None:
        """Warns once for the job, of something that all ranks know."""
        if self.rank == 0:
            warn(message)

    def shut_down(self) -> None:
        """Completes what peers still need, before all ranks `close` together. Collective."""
        for group in self._groups:
            group.shut_down()

    def close(self) -> None:
        """Releases the groups without waiting for other ranks. May be called again."""
        self._monitor.close()  # first, since after an alarm the others must find this rank where it was
        for group in (self.saves, *self._groups):
            group.close()
        shutdown.await_aborts()
        release_seed(self.seed)

    def _agree_on_start(self, model_facts: Mapping[str, str]) -> None:
        config, shared = self._config, self._config.model_dump(exclude=NODE_LOCAL_KEYS)
        settings = {f"the setting {key}": str(value) for key, value in shared.items()}
        facts = {**settings, "the device": self.device.type, **model_facts}
        require_same_start(self.host, facts, "start", ordered=True)
        by_rank = self.host.exchange([unused_seed(), has_fast_bf16(self.device)], what="start")
        self.seed: int = by_rank[0][0]
        self.precision: str = config.precision
        if self.precision == "auto":
            self.precision = "bf16" if all(is_fast for _, is_fast in by_rank) else "fp32"

    def _connect_axes(self, ties: Sequence[tuple[int, ...]]) -> None:
        """A group's name and its place in this order are its label in the ranks' records."""
        grid = self.grid
        self.data = self._connect("data", grid.groups(*BATCH))
        self.alone = self._connect("alone", [[self.rank]])
        known = {self._spanned(BATCH): self.data, (): self.alone}

        def along(name: str, *axes: str) -> Group:
            """Axes that join the same ranks share one group."""
            if (key := self._spanned(axes)) not in known:
                known[key] = self._connect(name, grid.groups(*axes))
            return known[key]

        self.copies = along("copies", *COPIES)
        self._shards, self._replicas = along("shards", SHARD, EXPERT, CONTEXT), along("replicas", REPLICA)
        self.expert_copies = along("expert copies", REPLICA, SHARD, CONTEXT)
        self._expert_shards = along("expert shards", SHARD, CONTEXT)
        self.expert = self.expert_host = self.expert_parts = self.alone
        if self.expert_size > 1:
            self.expert = self.expert_parts = self._connect("expert", grid.groups(EXPERT))
            self.expert_host = self._connect("expert on the host", grid.groups(EXPERT), on_cpu=True)
            if self.tensor_size > 1:  # they hold one copy of a layer's experts between them
                self.expert_parts = self._connect("expert parts", grid.groups(EXPERT, TENSOR))
            self.expert.in_lockstep = self.expert_host.in_lockstep = self.expert_parts.in_lockstep = True
        self.context = self.tensor = self.tensor_host = self.pipeline = self.headers = self.alone
        if self.tensor_size > 1:
            self._require_one_node_each(grid.groups(TENSOR))
            self.tensor = self._connect("tensor", grid.groups(TENSOR))
            self.tensor_host = self._connect("tensor on the host", grid.groups(TENSOR), on_cpu=True)
            self.tensor.in_lockstep = self.tensor_host.in_lockstep = True
        self.same_inputs = self.tensor_host  # on the CPU: the ranks that run each call of the model together
        if self.context_size > 1:
            self.context = self._connect("context", grid.groups(CONTEXT))
            self.same_inputs = self._connect("context on the host", grid.groups(CONTEXT, TENSOR), on_cpu=True)
            self.context.in_lockstep = True
        pipelines = grid.groups(PIPELINE)
        if self.pipeline_size > 1:
            self.pipeline = self._connect("pipeline", pipelines, roomy=True)
            self.headers = self._connect("headers", pipelines, on_cpu=True, roomy=True)  # the same ranks, on the CPU
        self.ties = dict.fromkeys(ties, self.pipeline)
        for tie in ties:
            if len(tie) < self.pipeline_size:
                self.ties[tie] = self._connect("ties", [[ranks[place] for place in tie] for ranks in pipelines])

    def _spanned(self, axes: Sequence[str]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if self.grid.size(axis) > 1)

    def _connect(self, name: str, sets: Sequence[Sequence[int]], *, on_cpu: bool = False, roomy: bool = False) -> Group:
        """Connects each set of ranks, and returns this rank's group. A rank in none of the sets is alone."""
        config, groups = self._config, []
        for ranks in sets:
            group = connect(
                self._world,
                ranks,
                name=name,
                device=self.device,
                transport="auto" if on_cpu and config.transport == "shm" else config.transport,
                timeout=config.timeout,
                host=on_cpu,
                roomy=roomy,
                watched=True,
            )
            self._on_failure.callback(group.close)
            if on_cpu:
                shutdown.close_before_exit_waits(group)
            groups.append(group)
        self._connected.append(max(groups, key=lambda group: group.size))
        return self._connected[-1]

    def _require_one_node_each(self, tensor_groups: Sequence[Sequence[int]]) -> None:
        nodes = self.host.exchange(node_identity(), what="start")
        for ranks in tensor_groups:
            if len({nodes[rank] for rank in ranks}) > 1:
                common = math.gcd(*(len(list(run)) for _, run in groupby(nodes)))
                raise ConfigError(
                    f"tensor.size: {len(ranks)} would join ranks {ranks[0]} to {ranks[-1]}, which are on different "
                    f"hosts, and every layer would wait for the network; try {divisors(common)}"
                )
