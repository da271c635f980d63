"""A `SharedLoader` in the shape that Trainer and accelerate expect of a prepared `DataLoader`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from phalanx.errors import UsageError
from phalanx.integrations.loader import Share, SharedLoader


class PreparedLoader:
    """Yields this rank's batches on its device, and tells `on_batch` the share of each, or None after the last."""

    remainder = -1  # no batch is filled up, so accelerate has nothing to cut off

    def __init__(self, shared: SharedLoader, device: torch.device, on_batch: Callable[[Share | None], object]) -> None:
        self.shared, self._device, self.on_batch = shared, device, on_batch
        self.around_epoch: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.end_of_dataloader, self._skipped = False, 0

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "batch_size", "collate_fn", "sampler", "num_workers", "drop_last"):
            raise AttributeError(name)
        return getattr(self.shared.source, name)

    def __len__(self) -> int:
        return len(self.shared) - self._skipped

    def set_epoch(self, epoch: int) -> None:
        self.shared.set_epoch(epoch)

    def skipping(self, batches: int) -> "PreparedLoader":
        loader = copy.copy(self)
        loader._skipped = batches
        return loader

    def __iter__(self) -> Iterator[Any]:
        self.end_of_dataloader = False
        GradientState()._add_dataloader(self)
        try:
            with self.around_epoch():
                shares = self.shared.shares(self._skipped)
                following = next(shares, None)
                while following:
                    (share, batch), following = following, next(shares, None)
                    self.end_of_dataloader = following is None
                    _require_equal_lists(share, batch)
                    self.on_batch(share)
                    yield send_to_device(batch, self._device, non_blocking=True)
        finally:
            self.on_batch(None)
            if self in GradientState().dataloader_references:
                GradientState()._remove_dataloader(self)


def as_accelerate_prepares(loader: DataLoader[Any], settings: Any, data_rank: int) -> DataLoader[Any]:
    """Returns a copy with the order that accelerate gives one process, and with the worker seeds of this share."""
    loader, batches = copy.copy(loader), loader.batch_sampler
    if (
        type(batches) is BatchSampler
        and type(old := batches.sampler) is RandomSampler
        and settings.use_seedable_sampler
    ):
        sampler = SeedableRandomSampler(
            data_source=old.data_source,
            replacement=old.replacement,
            num_samples=old._num_samples,
            generator=old.generator,
            data_seed=settings.data_seed,
        )
        vars(loader)["batch_sampler"] = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    if isinstance(seed := loader.worker_init_fn, partial) and "rank" in seed.keywords:
        loader.worker_init_fn = partial(seed, rank=data_rank)
    return loader


def _require_equal_lists(share: Share, batch: Any) -> None:
    """A trainer that takes lists of prompts, as GRPO does, finds its own among all ranks' by their number."""
    if isinstance(batch, list) and batch and isinstance(batch[0], dict) and len(set(share.sizes)) > 1:
        raise UsageError(
            f"a batch of {share.total} prompts cannot be divided equally among {len(share.sizes)} ranks, as this "
            f"trainer needs; make the number of prompts in the data set a multiple of {len(share.sizes)}"
        )
