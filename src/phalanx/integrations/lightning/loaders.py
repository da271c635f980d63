"""Gives each data rank its share of a Lightning loop's batches, and remembers the position for checkpoints.

As everywhere in Lightning, a loader's batch size is that of one rank. No sample is repeated to fill the ranks: one that
gets none holds a stand-in batch, which the step never sees.
"""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from phalanx.integrations.lightning.ranks import Ranks
from phalanx.record import recorder

Position = dict[str, Any]  # of plain values and tensors, which `torch.load(weights_only=True)` accepts
_LOOPS_ITERATOR = "lightning.pytorch.utilities.combined_loader"


class RankBatch:
    """One rank's part of a global batch. With no samples, `batch` is a stand-in."""

    def __init__(self, batch: Any, samples: int) -> None:
        self.batch, self.samples = batch, 0 if batch is None else samples


@dataclass(frozen=True)
class LoaderContext:
    ranks: Ranks
    timeout: float


class SplitLoader(ABC):
    """Stands in for the script's loader. Only Lightning's loops get shares from it, and a callback whole batches."""

    def __init__(self, loader: Iterable[Any], context: LoaderContext) -> None:
        self.loader, self._ranks, self._timeout = loader, context.ranks, context.timeout
        self.has_begun = False
        self._fetched: deque[Position] = deque()  # after each batch that the loop has not begun, since it may prefetch
        self._current: Position = {}
        self._trained: Position = {}  # at the last optimizer step
        self._start: tuple[Position, bool] | None = None
        self._has_run_out = False

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        if sys._getframe(1).f_globals.get("__name__") != _LOOPS_ITERATOR:
            return iter(self.loader)
        if not self._has_run_out:
            self._fetched.clear()
        self.has_begun, self._has_run_out = True, False
        return self._timed_shares()

    def note_batch(self) -> None:
        if self._fetched:
            self._current = self._fetched.popleft()

    def note_update(self) -> None:
        self._trained = self._current

    def seek(self, position: Position, *, within_epoch: bool) -> None:
        """Makes the next pass go on from `position`, or else be the one after the pass of `position`."""
        self._trained = self._current = position
        self._start = (position, within_epoch) if position else None

    def follow(self, earlier: "SplitLoader") -> None:
        """Goes on with the epochs of a loader that Lightning has reloaded."""
        self._trained = self._current = earlier._trained

    def batches_done(self, position: Position) -> int | None:
        """Returns how many of this loader's batches lie before a position that other batch sizes may have reached."""
        return None

    def position(self) -> Position:
        """Returns the position at the last optimizer step."""
        return self._trained

    def state_dict(self) -> Position:
        """With this pair of methods, Lightning knows that the loader resumes. The strategy saves its `position`."""
        return {}

    def load_state_dict(self, state: Position) -> None:
        return

    def _timed_shares(self) -> Iterator[RankBatch]:
        start, self._start = self._start, None
        shares = self._shares(*(start or ({}, False)))
        while True:
            with recorder.loading(self._timeout):
                item = next(shares, None)
            if item is None:
                self._has_run_out = True
                return
            self._fetched.append(item[1])
            yield item[0]

    @abstractmethod
    def _shares(self, start: Position, within_epoch: bool) -> Iterator[tuple[RankBatch, Position]]:
        """Yields one pass's shares, each with the position after it."""
