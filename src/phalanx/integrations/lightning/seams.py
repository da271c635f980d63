"""Names the parts of Lightning that the strategy uses and that are not public, so that a moved one is an error."""

import inspect
from operator import attrgetter

from lightning.pytorch import LightningModule, Trainer

from phalanx.errors import UsageError
from phalanx.integrations.seams import moved_seam

TESTED = "2.6"
_OF_TRAINER = (
    "_accelerator_connector.use_distributed_sampler",
    "_checkpoint_connector.hpc_save_path",
    "_signal_connector._sigterm_notifier_fn",
    "_signal_connector.received_sigterm",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_loop.batch_progress.increment_by",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.restarting",
    "precision_plugin._after_closure",
    "predict_loop.predictions",
    "predict_loop.return_predictions",
)
_LOG_ARGUMENTS = """self name value prog_bar logger on_step on_epoch reduce_fx enable_graph sync_dist sync_dist_group
add_dataloader_idx batch_size metric_attribute rank_zero_only""".split()  # noqa: SIM905


def moved(what: str) -> UsageError:
    return moved_seam(Trainer, f"has changed {what}", TESTED)


def require_seams(trainer: Trainer) -> None:
    for path in _OF_TRAINER:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise moved(f"Trainer.{path}") from None
    if list(inspect.signature(LightningModule.log).parameters) != _LOG_ARGUMENTS:
        raise moved("the arguments of LightningModule.log")
