"""A job's batches by their step, so that one can be left out, or looked at again."""

from collections.abc import Iterator, Sequence
from typing import Any

from phalanx.data.loader import Loader
from phalanx.finetune.preparation import PreparedJob


def open_loader(run: PreparedJob, sequences: Sequence[Any], **options: Any) -> Loader:
    """Opens the engine's loader over the job's training sequences, or over their indices."""
    job, data = run.job, run.job.data
    loader = run.engine.loader(sequences, job.batch_size, data.shuffle, job.seed, drop_last=data.drop_last, **options)
    loader.balance_by(run.train.costs)
    return loader


class Batches:
    def __init__(self, run: PreparedJob) -> None:
        self._loader = open_loader(run, run.train, collate_fn=run.collate)
        self._iterator: Iterator[Any] | None = None

    def of(self, step: int) -> Any:
        """Returns this rank's inputs and target. Every rank asks for the same steps in the same order."""
        loader = self._loader
        epoch, batches = divmod(step - 1, len(loader))
        if self._iterator is None or loader.position != (epoch, batches * loader.batch_size):
            loader.seek((epoch, batches * loader.batch_size))
            self._iterator = iter(loader)
        return next(self._iterator)
