"""Follows Lightning's data: splits each loader, opens each batch, and resumes the training loaders."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from phalanx.errors import UsageError
from phalanx.integrations.lightning.indexed_loader import IndexedLoader, has_indices
from phalanx.integrations.lightning.loaders import LoaderContext, Position, RankBatch, SplitLoader
from phalanx.integrations.lightning.seams import moved
from phalanx.integrations.lightning.stream_loader import StreamLoader
from phalanx.model.batch import leaves_of, map_leaves, without_samples

_PROGRESS = "epoch_loop.batch_progress"


class Feeder:
    """It lives for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, context: LoaderContext) -> None:
        self._trainer, self._context = trainer, context
        self.samples = 0  # of this rank, in the batch that is open
        self._training: list[SplitLoader] = []
        self._earlier: list[SplitLoader] = []  # before Lightning reloaded them
        self._positions: list[Position] = []  # a checkpoint's
        self._within_epoch = False
        self._untrained = 0  # batches since the last update; at a resume, the checkpoint's

    def split(self, loader: Any) -> SplitLoader:
        trainer = self._trainer
        loader = loader.loader if isinstance(loader, SplitLoader) else loader
        split: SplitLoader
        if has_indices(loader, may_split=trainer._accelerator_connector.use_distributed_sampler):
            split = IndexedLoader(loader, self._context, self._validation_loaders)
        else:
            split = StreamLoader(loader, self._context)
        if trainer.training:
            if any(each.has_begun for each in self._training):
                self._earlier, self._training, self._positions = self._training, [], []
            index = len(self._training)
            self._training.append(split)
            if index < len(self._earlier):
                split.follow(self._earlier[index])
            elif index < len(self._positions):
                split.seek(self._positions[index], within_epoch=self._within_epoch)
        return split

    def open_batch(self, shares: Any) -> Any:
        """Takes the batches out of their shares. A stand-in stays whole until `emptied`, for the transfer hooks."""
        found = [leaf for leaf in leaves_of(shares) if leaf is not None]
        if not all(isinstance(leaf, RankBatch) for leaf in found):
            raise moved("the way in which a loop iterates over its loaders")
        self.samples = max((share.samples for share in found), default=0)
        if self._trainer.training:
            self._untrained += 1
            for loader in self._training:
                loader.note_batch()

        def opened(share: RankBatch | None) -> Any:
            if share is None or share.samples or not self.samples:
                return share and share.batch
            return without_samples(share.batch, 1)  # another loader has samples for this step

        batch = map_leaves(opened, shares)
        return () if batch is None else batch  # for None, Lightning would skip the step on this rank alone

    def note_update(self) -> None:
        self._untrained = 0
        for loader in self._training:
            loader.note_update()

    def begin_window(self) -> None:
        """Notes that the open batch is the first of a gradient accumulation."""
        self._untrained = 1

    def state(self) -> dict[str, Any]:
        """Collective."""
        positions = [loader.position() for loader in self._training] or self._positions
        return {"positions": positions, "untrained": self._untrained}

    def resume(self, checkpoint: Mapping[str, Any], state: Mapping[str, Any] | None) -> None:
        """Reads the loaders' positions, before Lightning asks for a loader. `state` is None in its own checkpoints."""
        if not (loop := checkpoint.get("loops", {}).get("fit_loop")):
            return
        epochs, batches = loop["epoch_progress"]["current"], loop[_PROGRESS]
        restarts = epochs["ready"] != epochs["processed"] or self._trainer.max_steps != -1
        self._within_epoch = restarts and batches["current"]["processed"] > 0 and not batches["is_last_batch"]
        self._positions = state["positions"] if state else []
        self._untrained = state["untrained"] if state else 0
        if self._within_epoch and not state:
            self._context.ranks.loop.warn(
                "this checkpoint does not say which samples its last epoch has trained, so some may come again"
            )

    def align_progress(self) -> None:
        """Sets Lightning's count of the epoch's batches to the loaders' position. The batch size may have changed."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        progress, untrained, self._untrained = epoch_loop.batch_progress, self._untrained, 0
        if not self._positions:
            return
        if len(self._positions) != len(self._training):
            raise UsageError(
                f"the checkpoint was trained on {len(self._positions)} loaders, and this run has {len(self._training)}"
            )
        current: Any = progress.current
        goes_on = epoch_loop.restarting and current.processed > 0 and not progress.is_last_batch
        if goes_on != self._within_epoch:
            raise moved("the way in which it resumes an epoch")
        if goes_on:
            done = self._training[0].batches_done(self._positions[0]) if len(self._training) == 1 else None
            untrained -= current.ready - current.processed  # a batch that an error cut short
            progress.increment_by(-untrained if done is None else done - current.processed)

    def _validation_loaders(self) -> int:
        return len(self._trainer.num_val_batches) if self._trainer.training and self._trainer.enable_validation else 0


def emptied(batch: Any) -> Any:
    """Returns a batch or a step's output without samples, or as it is if it holds objects that cannot be emptied."""
    try:
        return without_samples(batch, 1)
    except UsageError:
        return batch
