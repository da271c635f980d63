"""Adam over shards that may be offloaded: one window is updated while the next is read and the last is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from phalanx.distributed.layout import Shard
from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.runtime.device import HOST
from phalanx.runtime.storage import FlatBuffer, MemoryStore, PendingFetch, Stores

WINDOW = 1 << 21  # elements
_BESIDE_A_CARD = 8  # windows as one, since there the update has many threads, or the GPU itself, to fill


@dataclass
class _Run:
    shard: Shard
    start: int
    buffers: list[FlatBuffer]  # master, both moments and gradient


class AdamPass:
    """One update. `update` must be called for each of `rounds`, in order."""

    def __init__(
        self, rounds: Sequence[Sequence[Shard]], settings: Mapping[Shard, AdamSettings], stores: Stores, scale: float
    ) -> None:
        self._stores, self._scale, self._device = stores, scale, stores.update_device
        travels = stores.optimizer is not stores.device or stores.parameters is not stores.device
        self._limit = WINDOW * (1 if stores.device.place == HOST else _BESIDE_A_CARD) if travels else None
        if stores.optimizer is stores.parameters and isinstance(stores.optimizer, MemoryStore):
            self._limit = None  # all of it is where the update runs
        self._by_round = [list(self._windows(shards, settings)) for shards in rounds]
        self._to_fetch = (runs for windows in list(self._by_round) for _, runs in windows)
        self._fetched = self._fetch_next()

    def update(self) -> None:
        for settings, runs in self._by_round.pop(0):
            arrivals, self._fetched = self._fetched, self._fetch_next()
            copies = [run.shard.copy and run.shard.copy.part(run.start, run.buffers[0].numel) for run in runs]
            blanks = [copy.blank(self._device) if copy else None for copy in copies]
            slices = [
                AdamSlice(master(), mean(), square(), grad(), blank, run.shard.state["step"])
                for run, (master, mean, square, grad), blank in zip(runs, arrivals, blanks, strict=True)
            ]
            adam_update(slices, settings, self._scale)
            for run, done, copy in zip(runs, slices, copies, strict=True):
                for buffer, values in zip(run.buffers, (done.master, done.exp_avg, done.exp_avg_sq), strict=False):
                    buffer.put(values)
                if copy and done.copy is not None:
                    copy.put(done.copy)

    def _fetch_next(self) -> list[list[PendingFetch]]:
        return [[buffer.fetch(self._device) for buffer in run.buffers] for run in next(self._to_fetch, ())]

    def _windows(
        self, shards: Sequence[Shard], settings: Mapping[Shard, AdamSettings]
    ) -> Iterator[tuple[AdamSettings, list[_Run]]]:
        alike: dict[AdamSettings, list[_Run]] = {}
        for shard in (shard for shard in shards if shard in settings):
            alike.setdefault(settings[shard], []).extend(self._runs(shard))
        for shared, runs in alike.items():
            window: list[_Run] = []
            filled = 0
            for run in runs:
                if self._limit and filled + run.buffers[0].numel > self._limit:
                    yield shared, window
                    window, filled = [], 0
                window.append(run)
                filled += run.buffers[0].numel
            yield shared, window

    def _runs(self, shard: Shard) -> Iterator[_Run]:
        state, numel = shard.state, shard.master.numel
        if not state:
            state |= {key: self._stores.optimizer.allocate(numel, torch.float32) for key in ("exp_avg", "exp_avg_sq")}
        state["step"] = int(state.get("step", 0)) + 1
        assert shard.grad is not None
        buffers, length = (shard.master, state["exp_avg"], state["exp_avg_sq"], shard.grad), self._limit or numel
        for start in range(0, numel, length):
            yield _Run(shard, start, [buffer.part(start, min(length, numel - start)) for buffer in buffers])


def adam_settings(group: dict[str, Any]) -> AdamSettings:
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    lr, beta1, beta2, eps, weight_decay = map(float, numbers)
    return AdamSettings(lr, beta1, beta2, eps, weight_decay, decoupled=group["decoupled_weight_decay"])
