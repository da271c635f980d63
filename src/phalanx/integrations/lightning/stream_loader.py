"""Splits a loader whose order cannot be listed: one over an `IterableDataset`, any iterable, or a rank's own data.

If all ranks get the same first batch, the stream has not been divided, and they take turns at its batches. Otherwise
each rank keeps its own, and one that has run out goes on without samples until all have.
"""

import zlib
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

from phalanx.errors import UsageError
from phalanx.integrations.lightning.loaders import LoaderContext, Position, RankBatch, SplitLoader
from phalanx.model.batch import MicroBatch, checksum, count_samples, leaves_of
from phalanx.record import recorder


class StreamLoader(SplitLoader):
    def __init__(self, loader: Iterable[Any], context: LoaderContext) -> None:
        super().__init__(loader, context)
        ranks, self._is_stateful = self._ranks, hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._begun: Iterator[Any] | None = None
        self._stand_in, self._takes_turns = None, False
        if ranks.data_size > 1:
            self._look_at_first_batch()
        lengths = ranks.exchange("a loader's length", _length(loader))
        self._length = None if None in lengths else max(lengths)
        if self._takes_turns and self._length is not None:
            self._length = -(-self._length // ranks.data_size)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def batches_done(self, position: Position) -> int | None:
        if "read" not in position or not (self._takes_turns or self._ranks.data_size == 1):
            return None
        return -(-position["read"] // self._ranks.data_size)

    def position(self) -> Position:
        """Collective, if the script's loader has a state of its own."""
        if not (self._is_stateful and self._trained):
            return self._trained
        own = self._trained.get("state")
        return {**self._trained, "state": None, "states": self._ranks.gather("a loader's state", own)}

    def _look_at_first_batch(self) -> None:
        with recorder.loading(self._timeout):
            batches = iter(self.loader)
            first = list(islice(batches, 1))
        self._begun, self._stand_in = chain(first, batches), next(iter(first), None)
        prints = self._ranks.of_data_ranks(self._ranks.exchange("a loader's first batch", _fingerprint(first)))
        self._takes_turns = prints[0] is not None and len(set(prints)) == 1
        if self._takes_turns:
            self._ranks.loop.warn(
                "a loader gives every rank the same batches, so each rank reads all of them and keeps its turn; to "
                "read less, divide the data by trainer.strategy.data_rank and data_size"
            )
        if None in prints and any(prints):  # a rank without any data borrows its stand-in
            self._stand_in = next(chain.from_iterable(self._ranks.gather("a loader's first batch", first)))

    def _shares(self, start: Position, within_epoch: bool) -> Iterator[tuple[RankBatch, Position]]:
        ranks, read = self._ranks, start.get("read", 0) if within_epoch else 0
        divided_by = 1 if self._takes_turns else ranks.data_size
        batches = self._open(start, within_epoch, divided_by)
        while True:
            group = list(islice(batches, ranks.data_size if self._takes_turns else 1))
            if not any(ranks.exchange("a loader's next batch", bool(group)) if ranks.data_size > 1 else [bool(group)]):
                return
            read += len(group) if self._takes_turns else 1
            own = group[ranks.data_rank :][:1] if self._takes_turns else group
            share = RankBatch(own[0], count_samples(own[0]) or 1) if own else RankBatch(self._stand_in, 0)
            state = self.loader.state_dict() if self._is_stateful else None  # type: ignore[attr-defined]
            yield share, {"read": read, "divided_by": divided_by, "batch_size": self._batch_size, "state": state}

    @property
    def _batch_size(self) -> int | None:
        return getattr(self.loader, "batch_size", None)

    def _open(self, start: Position, within_epoch: bool, divided_by: int) -> Iterator[Any]:
        """Returns the batches that are left of a pass."""
        begun, self._begun = self._begun, None
        is_alike = (start.get("divided_by"), start.get("batch_size")) == (divided_by, self._batch_size)
        if within_epoch and not is_alike:
            raise UsageError(
                "the checkpoint is from the middle of an epoch of a stream that had another batch size, or was divided "
                "among another number of ranks, so its place cannot be found; resume as it was, or from an epoch's end"
            )
        if within_epoch and "states" in start:
            self.loader.load_state_dict(start["states"][self._ranks.data_rank % divided_by])  # type: ignore[attr-defined]
            return iter(self.loader)
        batches = begun or iter(self.loader)
        for _ in islice(batches, start["read"] if within_epoch else 0):
            recorder.progress()
        return batches


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream
        return None


def _fingerprint(batches: list[Any]) -> str | None:
    """Identifies a batch by its tensors and plain values. Other objects count by the tensors that they hold."""
    if not batches:
        return None
    leaves = [leaf for each in leaves_of(batches) for leaf in leaves_of(getattr(each, "__dict__", None) or each)]
    plain = [leaf.tolist() if hasattr(leaf, "flags") else leaf for leaf in leaves]  # numpy's arrays
    text = repr([leaf for leaf in plain if isinstance(leaf, list | tuple | str | bytes | int | float)])
    return f"{checksum([MicroBatch(leaves, None, 0)])} {zlib.crc32(text.encode())}"
