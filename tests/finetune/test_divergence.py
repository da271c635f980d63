"""Gradients and losses that are not finite."""

import math
import os
import shutil
from functools import partial

import pytest
from finetune import tiny
from finetune.jobs import run, saved_steps

from phalanx.engine import Engine


def spoil(steps, part):
    """Makes the gradient or the loss of these steps infinite, as a bad batch would."""
    usual = Engine.train_step

    def hook(module, inputs, output):
        if part == "loss":
            return output * math.inf
        output.register_hook(lambda gradient: gradient * math.inf)

    def train_step(engine, *batch):
        if engine.steps + 1 not in steps:
            return usual(engine, *batch)
        with engine.model.model.norm.register_forward_hook(hook):
            return usual(engine, *batch)

    Engine.train_step = train_step


@pytest.fixture
def job(tmp_path):
    return tiny.write_job(tmp_path, max_steps=9, checkpoint={"every": 2, "keep": 1})


def test_gradients_that_are_not_finite_are_skipped_said_and_counted(job, tmp_path):
    steps = [2, 3, 4, 5, 7, 8]
    done = run(job, first=[partial(spoil, steps, "gradient")])
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out") if line["skipped"]] == steps
    assert done.err.count("was skipped") == 6
    assert "6 of 9 steps had a gradient that is not finite" in done.out


@pytest.mark.parametrize(
    ("steps", "part", "finding"),
    [(range(3, 8), "gradient", "steps 3 to 7 all have a gradient that is not finite"), ([7], "loss", "a loss of nan")],
)
def test_a_stop_saves_weights_that_are_sound_and_the_next_run_goes_past_the_rows(job, tmp_path, steps, part, finding):
    again = partial(run, job, first=[partial(spoil, steps, part)])
    err = again(code=2).err
    assert (finding in err, "Step 7 is on disk" in err, saved_steps(tmp_path / "out")) == (True, True, [6, 7])
    assert "warning" not in again(ranks=1).out
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out")] == [*range(1, 10)]


def test_ruined_weights_are_not_saved_and_removing_the_named_checkpoint_is_a_way_back(job, tmp_path):
    err = run(job, "optimizer.lr=1e39", "checkpoint.every=1", ranks=1, code=2).err
    [checkpoint] = (tmp_path / "out/checkpoints").iterdir()
    assert f"Step 1 is on disk, and the next run goes on from {checkpoint}," in err
    shutil.rmtree(checkpoint)
    run(job, ranks=1)


def test_a_ruinous_last_update_names_its_checkpoint_and_leaves_no_draft(job, tmp_path):
    assert "000001-step-1, which may hold" in run(job, "optimizer.lr=1e39", "max_steps=1", ranks=1, code=2).err
    assert sorted(os.listdir(tmp_path / "out")) == ["checkpoints", "metrics.jsonl", "resolved.yaml"]


def test_nothing_is_saved_before_the_first_update(job, tmp_path):
    err = run(job, "max_steps=4", ranks=1, first=[partial(spoil, range(9), "gradient")], code=2).err
    assert ("the next run starts at step 1" in err, saved_steps(tmp_path / "out")) == (True, [])
