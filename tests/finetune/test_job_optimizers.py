"""Jobs with Muon, and with small optimizer state."""

import shutil

import pytest
import torch
from finetune import tiny
from finetune.jobs import finish
from finetune.plain import load, mean_loss, packed_rows

from phalanx.errors import ConfigError
from phalanx.finetune.config import read_job

KEYS = {"data": {"shuffle": False}, "batch_size": 2, "schedule": {"name": "constant"}, "epochs": 2}
ENGINE = {"precision": "fp32", "clip_grad_norm": None, "zero": {"stage": 3}}


def plain_losses(model, optimizers, steps):
    rows, losses = packed_rows(12), []
    for batch in ([rows[at : at + 2] for at in range(0, len(rows), 2)] * 2)[:steps]:
        (loss := mean_loss(model, [each for row in batch for each in row])).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


def test_jobs_with_muon_and_with_int8_state_follow_plain_loops_across_a_resume(tmp_path):
    path = tiny.write_job(tmp_path, **KEYS, engine=ENGINE, optimizer={"lr": 0.01, "eps": 1e-4})
    muon, int8 = ([f"output_dir={tmp_path / name}"] for name in ("muon", "int8"))
    muon, int8 = [*muon, "optimizer.name=muon"], [*int8, "engine.optimizer_state=int8"]
    first = ["max_steps=2", "checkpoint.every=2"]
    finish(2, (path, *muon, *first), (path, *int8, *first))
    for name in ("muon", "int8"):
        shutil.rmtree(tmp_path / name / "model")
    finish(2, (path, *muon, "engine.zero.stage=1"), (path, *int8))
    for name in ("muon", "int8"):
        model = load(tmp_path / "base")
        hidden = [p for key, p in model.named_parameters() if "_proj.weight" in key and name == "muon"]
        optimizers = [torch.optim.AdamW([p for p in model.parameters() if p not in set(hidden)], 0.01, eps=1e-4)]
        optimizers += [torch.optim.Muon(hidden, 0.01, adjust_lr_fn="match_rms_adamw")] if hidden else []
        found = [row["loss"] for row in tiny.read_metrics(tmp_path / name) if "loss" in row]
        assert len(found) > 3 and found == pytest.approx(plain_losses(model, optimizers, len(found)), rel=2e-3)


@pytest.mark.parametrize("name", ["sgd", "muon"])
def test_small_state_without_adam_is_refused_before_the_model_loads(name, tmp_path):
    path = tiny.write_job(tmp_path, model="no/model", optimizer={"name": name}, engine={"optimizer_state": "int8"})
    with pytest.raises(ConfigError, match=f"cannot apply to {name}"):
        read_job(path)
