"""Stops all ranks after the same batch when any of them gets a signal.

Lightning's own handler broadcasts from inside the signal handler, on the ranks that got the signal. That can pair with
any other collective, so it is turned off, and the engine's flag takes its place.
"""

import signal
from contextlib import ExitStack

from lightning.pytorch import Trainer

from phalanx.engine import Engine

EXIT_CODE = 128 + signal.SIGTERM  # Lightning's own is 0, which a scheduler takes for a finished job


def take_over_signals(trainer: Trainer, undo: ExitStack) -> None:
    for owner, name in [
        (trainer._signal_connector, "_sigterm_notifier_fn"),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"),
    ]:
        setattr(owner, name, _do_nothing)
        undo.callback(delattr, owner, name)


def pass_on_stop(trainer: Trainer, engine: Engine) -> None:
    """Makes Lightning raise its `SIGTERMException` at the end of this batch, if the ranks have agreed to stop."""
    if engine.should_stop:
        trainer._signal_connector.received_sigterm = True


def save_for_requeue(trainer: Trainer) -> None:
    """Saves under Lightning's name for a preempted job, which `ckpt_path="hpc"` finds, and under Slurm `fit` itself."""
    if trainer.checkpoint_callbacks and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        path = trainer.strategy.broadcast(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
        trainer.save_checkpoint(path, weights_only=False)
        trainer.print(f"A signal has stopped the training; resume it with ckpt_path={path!r}")


def _do_nothing(*_: object) -> None:
    pass
