"""The ranks of a job that another library's loop drives. They keep in step here before, between and after engines.

Invariant: a rank waits for the others only at one barrier, which every engine shares. So whatever a rank asks of an
engine is served, also by a rank that has no samples or has reached the end of the script.
"""

import atexit
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from phalanx.config import Config
from phalanx.distributed import Monitor, connect, join_world, serialization, shutdown
from phalanx.distributed.grid import AXES, BATCH, RankGrid
from phalanx.distributed.script_barriers import precede_script_barriers
from phalanx.distributed.synchronizer import Synchronizer
from phalanx.errors import ConfigError, UsageError, warn
from phalanx.record import exits, recorder
from phalanx.runtime.buffers import as_bytes
from phalanx.runtime.device import HOST
from phalanx.runtime.torch_private import DisableTorchFunction

_GATHER = "a gather in "


@dataclass(frozen=True)
class DataLayout:
    """Which ranks get which share of a batch. Those of a tensor group, a context group or a pipeline get the same."""

    rank: int  # this process's data-parallel rank
    leaders: Sequence[int]  # the first rank of each share

    @staticmethod
    def of(config: Config, ranks: "LoopRanks") -> "DataLayout":
        grid = RankGrid.of(config, ranks.size)
        if idle := ranks.size - grid.size(*AXES):
            raise ConfigError(
                f"data_size, tensor.size, context.size and pipeline.size leave {idle} of the {ranks.size} ranks idle, "
                f"and a trainer needs them all; start {grid.size(*AXES)} ranks"
            )
        leaders = [grid.peer(0, BATCH, share) for share in range(grid.size(*BATCH))]
        return DataLayout(grid.index(ranks.rank, *BATCH), leaders)

    @property
    def size(self) -> int:
        return len(self.leaders)

    def of_shares(self, by_rank: Sequence[Any]) -> list[Any]:
        """Picks one value for each share, and leaves out the None of those without samples."""
        return [by_rank[leader] for leader in self.leaders if by_rank[leader] is not None]


class LoopRanks:
    """A CPU group over all ranks. `loop_ranks` makes the process's only one."""

    def __init__(self, timeout: float) -> None:
        world = join_world(timeout)
        self.rank, self.size, self.is_main = world.rank, world.size, world.rank == 0
        self._monitor = Monitor(world, timeout, will_move=True)
        self.group = connect(
            world,
            range(self.size),
            name="loop",
            device=HOST,
            transport="auto",
            timeout=timeout,
            host=True,
            watched=True,
        )
        shutdown.close_before_exit_waits(self.group)
        self.sync = Synchronizer(self.group, [])
        self.sync.allow_alone("model.generate()")
        self._serving: ExitStack | None = None
        atexit.register(self._serve_until_all_exit)

    def move_records(self, run_dir: Path) -> None:
        """Moves the record there, unless somebody has chosen its place."""
        self._monitor.move(run_dir)

    def warn(self, message: str) -> None:
        """Warns once for the job, of something that all ranks know."""
        if self.is_main:
            warn(message)

    def serve_in_barriers(self) -> None:
        """From now on, a rank also serves the engines in the script's own barriers and at the script's end."""
        if self.size > 1 and not self._serving:
            self._serving = ExitStack()
            barrier = partial(self.wait_for_all, "dist.barrier()")
            precede_script_barriers(barrier, self._serve_until_all_exit, self._serving)

    def wait_for_all(self, call: str) -> None:
        self.sync.synchronize(call)

    def all_gather(self, value: Any, call: str) -> list[Any]:
        """Returns each rank's value, with its tensors on the CPU. A rank in `stand_by` has None."""
        with DisableTorchFunction():
            data = _encode(value, call)
            sizes = self.sync.synchronize(_GATHER + call, len(data))
            parts = self._all_gather_bytes(data, sizes, call)
            return [_decode(part[:size]) if size else None for part, size in zip(parts, sizes, strict=True)]

    def broadcast(self, value: Any, call: str) -> Any:
        """Returns rank 0's value."""
        data = _encode(value, call) if self.is_main and self.size > 1 else None
        size = self.sync.synchronize(call, None if data is None else len(data))[0]
        if size is None:
            return value
        data = torch.empty(size, dtype=torch.uint8) if data is None else data
        self.group.broadcast(data, 0, what=call).wait()
        return value if self.is_main else _decode(data)

    def stand_by(self, until: str) -> list[Any]:
        """Takes part, with no value, in all that the other ranks do up to the call `until`. Returns its values."""
        while True:
            call, values = self.sync.follow(until)
            if call == until:
                return values
            if call.startswith(_GATHER):
                self._all_gather_bytes(torch.empty(0, dtype=torch.uint8), values, call.removeprefix(_GATHER))

    def _all_gather_bytes(self, data: Tensor, sizes: Sequence[int | None], call: str) -> Tensor:
        width = max(size or 0 for size in sizes)
        own, parts = torch.zeros(width, dtype=torch.uint8), torch.empty(self.size, width, dtype=torch.uint8)
        own[: len(data)] = data
        self.group.all_gather(parts.view(-1), own, [width], what=call).wait()
        return parts

    def _serve_until_all_exit(self) -> None:
        """Scripts often end with work that rank 0 does alone, and that may need the others' shards."""
        serving, self._serving = self._serving, None
        if serving:
            with serving, recorder.busy():
                if not exits.is_failing():
                    self.wait_for_all("the end of the script")


_made: list[LoopRanks] = []


def loop_ranks(timeout: float) -> LoopRanks:
    """Returns the process's group. The first call is collective."""
    if not _made:
        _made.append(LoopRanks(timeout))
    _made[0].group.timeout = timeout
    return _made[0]


def _encode(value: Any, call: str) -> Tensor:
    def describe(tensor: Tensor) -> tuple[Any, ...]:
        values = tensor.detach().to(HOST).contiguous()
        return values.dtype, tuple(values.shape), as_bytes(values).numpy().tobytes()

    try:
        return torch.frombuffer(bytearray(serialization.dumps(value, describe)), dtype=torch.uint8)
    except pickle.PicklingError as error:
        raise UsageError(f"{call} cannot send its value to the other ranks: {error}") from None


def _decode(data: Tensor) -> Any:
    def build(description: tuple[Any, ...]) -> Tensor:
        dtype, shape, values = description
        tensor = torch.empty(shape, dtype=dtype)
        as_bytes(tensor).numpy().data[:] = values
        return tensor

    return serialization.loads(data.numpy().tobytes(), build)
