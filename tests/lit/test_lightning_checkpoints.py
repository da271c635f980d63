"""Lightning's checkpoints under the strategy: saving, loading, resuming elsewhere, and models that stay in shards."""

import os
import shutil
import signal
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lit.modules import Classifier, loader_for, samples, trainer_for, weights_of
from lit.test_lightning_parity import Stream
from torch.utils.data import DataLoader

import phalanx
from phalanx.model import spilling
from support.parity import assert_close
from support.ranks import run_ranks

STAGE_3 = {"zero": {"stage": 3}}
EVERY = {"save_top_k": -1, "filename": "{step}", "auto_insert_metric_name": False}


def _fit(config, folder, resume=None, saves=None, module=None, stream=False, seed=7, callbacks=(), **options):
    """Trains three epochs of five batches, in accumulations of two. Returns the weights, and this rank's samples."""
    module = module or Classifier(adam=True)
    callbacks = [*callbacks, *([ModelCheckpoint(folder, **saves)] if saves else [])]
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": bool(saves), **options}
    trainer = trainer_for(config, folder, callbacks=callbacks, **options)
    torch.manual_seed(seed)
    loader = loader_for(trainer, Stream(samples(25))) if stream else loader_for(trainer, samples(25), shuffle=True)
    trainer.fit(module, loader, loader_for(trainer, samples(7, 1)), ckpt_path=resume)
    return trainer, module


def _weights(*args, **options):
    return weights_of(_fit(*args, **options)[1])


def _resume_each(config, folder, names, **options):
    return [_weights(config, folder, folder / name, seed=99, **options) for name in names]


def test_a_run_resumes_on_other_ranks_with_the_same_samples(tmp_path):
    saves = {**EVERY, "every_n_train_steps": 1}
    expected, _ = run_ranks(2, _weights, STAGE_3, tmp_path, saves=saves, max_epochs=2)
    assert_close(expected, run_ranks(1, _weights, None, tmp_path / "stock", max_epochs=2)[0])
    for results in run_ranks(3, _resume_each, {"zero": {"stage": 1}}, tmp_path, ["1.ckpt", "5.ckpt"], max_epochs=2):
        assert_close(results, [expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saves", "names", "options"),
    [
        ({"every_n_epochs": 1}, ["3.ckpt", "6.ckpt"], {}),
        ({"every_n_epochs": 1}, ["1.ckpt"], {"val_check_interval": 3}),  # in the middle of an accumulation
    ],
)
def test_other_moments_resume_as_the_unbroken_run(saves, names, options, tmp_path):
    expected, _ = run_ranks(2, _weights, STAGE_3, tmp_path, saves=EVERY | saves, **options)
    assert_close(run_ranks(1, _resume_each, {}, tmp_path, names, **options)[0], [expected] * len(names))


def _seen(config, folder, size, **options):
    module, trainer = Classifier(adam=True), trainer_for(config, folder, max_epochs=1)
    trainer.fit(module, DataLoader(samples(25), size, shuffle=True), **options)
    return [index for batch in module.seen for index in batch]


def _seen_until_step_1(folder):
    _, module = _fit(STAGE_3, folder, saves={**EVERY, "every_n_train_steps": 1}, max_steps=1)
    return [index for batch in module.seen for index in batch]


@pytest.mark.slow
def test_another_global_batch_finishes_the_epoch_with_the_other_samples(tmp_path):
    before = run_ranks(2, _seen_until_step_1, tmp_path)
    after = run_ranks(2, _seen, {}, tmp_path, 2, ckpt_path=tmp_path / "1.ckpt")
    assert sorted(index for seen in (*before, *after) for index in seen) == list(range(25))


@pytest.mark.slow
def test_a_stream_resumes_at_its_place(tmp_path):
    expected, _ = run_ranks(2, _weights, STAGE_3, tmp_path, saves={**EVERY, "every_n_train_steps": 1}, stream=True)
    assert_close(run_ranks(2, _resume_each, {}, tmp_path, ["4.ckpt"], stream=True)[0], [expected])


@pytest.mark.slow
def test_lightnings_own_checkpoint_resumes(tmp_path):
    options = {"stream": True, "limit_train_batches": 4}
    (expected,) = run_ranks(1, _weights, None, tmp_path, saves={**EVERY, "every_n_epochs": 1}, **options)
    assert_close(run_ranks(2, _resume_each, STAGE_3, tmp_path, ["2.ckpt"], **options)[0], [expected])


def _keep_the_best_and_save_afterwards(folder):
    saves = {"monitor": "step", "mode": "max", "save_last": True, "filename": "best-{epoch}"}
    trainer, module = _fit(STAGE_3, folder, saves=saves, max_epochs=2)
    trained, best = weights_of(module), trainer.checkpoint_callback
    validated = float(trainer.callback_metrics["val_loss"])
    trainer.save_checkpoint(folder / "after.ckpt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    for name in ("last", "after", "weights"):
        assert_close(weights_of(Classifier.load_from_checkpoint(folder / f"{name}.ckpt")), trained)
    (tested,) = trainer.test(dataloaders=loader_for(trainer, samples(7, 1)), ckpt_path="best", verbose=False)
    assert_close(tested["val_loss"], validated)
    kept = [os.path.basename(best.best_model_path), "last.ckpt", "after.ckpt"]
    assert set(os.listdir(folder)) == {"_phalanx", "weights.ckpt", *kept, *(f"{name}.shards" for name in kept)}
    assert len(os.listdir(folder / "last.ckpt.shards")) == 1
    assert_close(*_resume_each(STAGE_3, folder, ["last.ckpt", "after.ckpt"]))


def test_model_checkpoint_load_from_checkpoint_and_a_save_after_fit(tmp_path):
    run_ranks(2, _keep_the_best_and_save_afterwards, tmp_path)


def _fail_to_save(folder):
    trainer, _ = _fit(STAGE_3, folder, saves={"save_last": True, "save_top_k": 0}, max_epochs=1)
    expected = _weights(STAGE_3, folder, folder / "last.ckpt", max_epochs=2)
    full_disk = mock.patch("torch.save", side_effect=OSError(28, "No space left on device"))
    with full_disk, pytest.raises(phalanx.ClusterError, match=r"cannot write .*last\.ckpt: No space left"):
        trainer.save_checkpoint(folder / "last.ckpt")
    assert_close(_weights(STAGE_3, folder, folder / "last.ckpt", max_epochs=2), expected)
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "last.ckpt.shards")
    dist.barrier()
    with pytest.raises(phalanx.UsageError, match="copy that folder along with the file"):
        _fit(STAGE_3, folder, folder / "last.ckpt")


@pytest.mark.slow
def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path):
    run_ranks(2, _fail_to_save, tmp_path)


class Signal(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, trainer.current_epoch, batch_idx) == (1, 1, 1):
            os.kill(os.getpid(), signal.SIGTERM)


def _stop_and_resume(folder):
    with pytest.raises(SystemExit) as stop:
        _fit(STAGE_3, folder, saves={"save_top_k": 0}, callbacks=[Signal()])
    assert stop.value.code == 143
    assert_close(_weights(STAGE_3, folder, "hpc"), _weights(STAGE_3, folder))


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(tmp_path):
    run_ranks(2, _stop_and_resume, tmp_path)


class Late(Classifier):
    def __init__(self, device="cpu"):
        super().__init__(adam=True)
        self.net, self.where = None, device

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(1)
            with torch.device(self.where):
                self.build()
            self.were_spilled = all(map(spilling.is_spilled, self.parameters()))


def _train_a_large_model(folder, device):
    spilling.MEMORY_SHARE = 0
    trainer, module = trainer_for(STAGE_3, folder), Late(device)
    trainer.validate(module, loader_for(trainer, samples(7)), verbose=False)
    assert module.were_spilled == (device == "cpu")
    trainer, _ = _fit(STAGE_3, folder, module=module, max_epochs=1)
    trained = trainer.strategy.engine.full_state_dict()  # it is still in shards
    trainer.test(module, loader_for(trainer, samples(7)), verbose=False)
    trainer.save_checkpoint(folder / "large.ckpt")
    assert_close(weights_of(Late.load_from_checkpoint(folder / "large.ckpt", device="cpu")), trained)
    resumed, _ = _fit(STAGE_3, folder, folder / "large.ckpt", module=Late(device), max_epochs=2)
    return resumed.strategy.engine.full_state_dict()


@pytest.mark.parametrize("device", ["cpu", pytest.param("meta", marks=pytest.mark.slow)])
def test_a_model_that_is_too_large_stays_in_shards(device, tmp_path):
    expected = run_ranks(1, _weights, None, tmp_path / "stock", max_epochs=2)[0]
    assert_close(run_ranks(2, _train_a_large_model, tmp_path, device), [expected] * 2)
