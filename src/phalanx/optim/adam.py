"""Adam over shards that may be offloaded: one window is updated while the next is read and the last is written."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.layout import Shard
from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.runtime.device import HOST
from phalanx.runtime.moments import BLOCK, FLOAT_FORMS, INT8_KEY, KEYS, Int8Moments, count_blocks
from phalanx.runtime.storage import FlatBuffer, MemoryStore, PendingFetch, Stores

WINDOW = 1 << 21  # elements
_GPU_WINDOW_FACTOR = 8  # with a GPU, the update has many threads or the GPU itself to keep busy


@dataclass(slots=True)
class _Run:
    shard: Shard
    start: int
    buffers: list[FlatBuffer]  # master, both moments, their scales if they are int8, and gradient


class AdamPass:
    """One update. `update` must be called for each of `rounds`, in order."""

    def __init__(
        self,
        rounds: Sequence[Sequence[Shard]],
        settings: Mapping[Shard, AdamSettings],
        stores: Stores,
        scale: float | Tensor,
    ) -> None:
        self._settings, self._stores, self._scale, self._device = settings, stores, scale, stores.update_device
        self._is_offloaded = stores.optimizer is not stores.device or stores.parameters is not stores.device
        self._limit = (
            WINDOW * (1 if stores.device.place == HOST else _GPU_WINDOW_FACTOR) if self._is_offloaded else None
        )
        if stores.optimizer is stores.parameters and isinstance(stores.optimizer, MemoryStore):
            self._limit = None  # all of it is where the update runs
        self._stateless = [shard for shard in settings if not shard.state]
        self._by_round = [list(self._windows(shards)) for shards in rounds]
        self._to_fetch = (runs for windows in list(self._by_round) for runs in windows)
        self._fetched = self._fetch_next()

    def update(self) -> None:
        for runs in self._by_round.pop(0):
            arrivals, self._fetched = self._fetched, self._fetch_next()
            copies = [run.shard.copy and run.shard.copy.part(run.start, run.buffers[0].numel) for run in runs]
            blanks = [copy.blank(self._device) if copy else None for copy in copies]
            slices = [_slice(*each) for each in zip(runs, arrivals, blanks, strict=True)]
            adam_update(slices, [self._settings[run.shard] for run in runs], self._scale)
            if self._is_offloaded:
                for run, done, copy in zip(runs, slices, copies, strict=True):
                    _put_back(run, done, copy)

    def undo_counts(self) -> None:
        """Leaves the state as it was, after an update that the device has skipped."""
        for shard in self._settings:
            shard.state["step"] -= 1
        for shard in self._stateless:
            shard.state.clear()

    def _fetch_next(self) -> list[list[PendingFetch]]:
        return [[buffer.fetch(self._device) for buffer in run.buffers] for run in next(self._to_fetch, ())]

    def _windows(self, shards: Sequence[Shard]) -> Iterator[list[_Run]]:
        window: list[_Run] = []
        filled = 0
        for run in (run for shard in shards if shard in self._settings for run in self._runs(shard)):
            if self._limit and window and filled + run.buffers[0].numel > self._limit:
                yield window
                window, filled = [], 0
            window.append(run)
            filled += run.buffers[0].numel
        if window:
            yield window

    def _runs(self, shard: Shard) -> Iterator[_Run]:
        state, numel = shard.state, shard.master.numel
        self._prepare_moments(state, numel)
        state["step"] = int(state.get("step", 0)) + 1
        assert shard.grad is not None
        length = self._limit or numel
        if INT8_KEY in state:
            length = count_blocks(length) * BLOCK
        for start in range(0, numel, length):
            span = start, min(length, numel - start)
            moments = state[INT8_KEY].part(*span) if INT8_KEY in state else [state[key].part(*span) for key in KEYS]
            yield _Run(shard, start, [shard.master.part(*span), *moments, shard.grad.part(*span)])

    def _prepare_moments(self, state: dict[str, Any], numel: int) -> None:
        """Allocates the moments, or converts those that came in another form from the optimizer or a checkpoint."""
        store, form = self._stores.optimizer, self._stores.moments
        if INT8_KEY in state or (KEYS[0] in state and state[KEYS[0]].dtype == FLOAT_FORMS.get(form)):
            return
        earlier = [state.pop(key) for key in KEYS if key in state]
        spans = [(start, min(WINDOW, numel - start)) for start in range(0, numel if earlier else 0, WINDOW)]
        if form == "int8":
            state[INT8_KEY] = Int8Moments.zeros(store, numel)
            pieces = ([buffer.part(*span).read(self._device) for buffer in earlier] for span in spans)
            list(state[INT8_KEY].fill(pieces))
            return
        state |= {key: store.allocate(numel, FLOAT_FORMS[form]) for key in KEYS}
        for key, buffer in zip(KEYS, earlier, strict=False):
            for span in spans:
                state[key].part(*span).put(buffer.part(*span).read(self._device))


def _put_back(run: _Run, done: AdamSlice, copy: FlatBuffer | None) -> None:
    written = (done.master, done.exp_avg, done.exp_avg_sq, *([] if done.scales is None else [done.scales]))
    for buffer, values in zip(run.buffers, written, strict=False):
        buffer.put(values)
    if copy and done.copy is not None:
        copy.put(done.copy)


def _slice(run: _Run, arrivals: Sequence[PendingFetch], copy: Tensor | None) -> AdamSlice:
    master, mean, square, *scales, grad = [arrival() for arrival in arrivals]
    part = AdamSlice(master, mean, square, grad, copy, run.shard.state["step"], scales[0] if scales else None)
    if mean.dtype != torch.float32:  # copies of a shard must round alike, so nothing here depends on the rank
        placement = run.shard.placement
        before, _, after = placement.grid
        first = placement.region(run.shard.part)[0] * before * after + run.start
        part.counter = zlib.crc32(f"{part.step} {placement.names[0]}".encode()) + first
    return part


def adam_settings(group: dict[str, Any]) -> AdamSettings:
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    lr, beta1, beta2, eps, weight_decay = map(float, numbers)
    return AdamSettings(lr, beta1, beta2, eps, weight_decay, decoupled=group.get("decoupled_weight_decay", True))
