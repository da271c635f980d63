"""Gives every rank all the predictions, in the order of the data."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from phalanx.integrations.lightning.ranks import Ranks


def gather_predictions(trainer: Trainer, ranks: Ranks, had_samples: Sequence[bool]) -> None:
    """Fills the lists that `trainer.predict` is about to return. `had_samples` is this rank's, for every batch."""
    loop = trainer.predict_loop
    if ranks.data_size == 1 or not loop.return_predictions:
        return
    flags = iter(had_samples)
    by_loader: list[list[Any]] = [loop.predictions] if loop.num_dataloaders == 1 else loop.predictions
    for outputs in by_loader:
        by_rank = ranks.gather("the predictions", [[output] if next(flags) else [] for output in outputs])
        outputs[:] = chain.from_iterable(chain.from_iterable(zip(*by_rank, strict=True)))
